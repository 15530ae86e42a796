"""Writing progress and relayed output. A run must not end because nobody can read about it."""

import os
import select
import sys
from collections.abc import Iterable
from typing import TextIO

from gputui.report.text import marks
from gputui.report.text.terminal import Terminal


def open_closed_streams() -> None:
    """Points stdin, stdout and stderr at /dev/null if they are closed. A file would take their number."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            null = os.open(os.devnull, os.O_RDWR)
            if null != number:
                os.dup2(null, number)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, "w" if number else "r"))


class LossyTerminal(Terminal):
    def _send(self, text: str) -> None:
        write(self._stream, text.encode(errors="replace"))


def warn(sentences: Iterable[str]) -> None:
    terminal = LossyTerminal(sys.stderr)
    for words in sentences:
        terminal.print(marks.warnings([words], terminal.width))


def write(stream: TextIO, data: bytes) -> None:
    """Writes past the stream's buffer. What a closed pipe, a lost terminal or a full disk refuses is lost."""
    while data:
        try:
            data = data[os.write(stream.fileno(), data) :]
        except BlockingIOError:
            select.select([], [stream], [])
        except OSError:
            return
