"""Progress lines, warnings and relayed output. A write never fails, so that a lost terminal ends no run."""

import os
import select
import sys
import time
from collections.abc import Iterable
from typing import TextIO

from gputui.report.text import marks
from gputui.report.text.lines import Line, fit
from gputui.report.text.terminal import Terminal

LOGGED_EVERY_S = 5.0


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
    for sentence in sentences:
        terminal.print(marks.warnings([sentence], terminal.width))


def write(stream: TextIO, data: bytes) -> None:
    """Writes past the stream's buffer. What a closed pipe, a lost terminal or a full disk refuses is lost."""
    while data:
        try:
            data = data[os.write(stream.fileno(), data) :]
        except BlockingIOError:
            select.select([], [stream], [])
        except OSError:
            return


class ProgressDisplay:
    """A headless run's progress, on stderr.

    On a terminal, one line that is redrawn. In a log, a line for each stage and then fewer and fewer.
    """

    def __init__(self) -> None:
        self._terminal = LossyTerminal(sys.stderr)
        self._drawn = False
        self._stage = ""
        self._started = self._logged_at = time.monotonic()

    def show(self, line: Line, stage: str) -> None:
        now = time.monotonic()
        if self._terminal.interactive:
            self._terminal.write(f"\r{self._terminal.styled(fit(line, self._terminal.width - 1))}\x1b[K")
            self._drawn = True
        elif stage != self._stage or now - self._logged_at > max(LOGGED_EVERY_S, (now - self._started) / 20):
            self._terminal.print([line])
            self._stage = stage
            self._logged_at = now

    def clear(self) -> None:
        if self._drawn:
            self._terminal.write("\r\x1b[K")
            self._drawn = False

    def say(self, line: Line) -> None:
        self.clear()
        self._terminal.print([line])
