"""The end of a workload's output, as lines of plain text."""

import codecs
import re
import time
from collections import deque
from pathlib import Path

from gputui.plaintext import plain
from gputui.runs.overflow import overflow_of
from gputui.runs.tail import StoredTail

MAX_LINES = 2_000
_MAX_LINE_CHARS = 2_000
_MAX_BACKLOG_BYTES = 256_000
_PROMPT = re.compile(r"([:?>]|\(Pdb\+*\)|[\[(]\w+/\w+[\])]) ?$")
_PROMPT_QUIET_S = 1


class Output:
    def __init__(self, path: Path) -> None:
        self._tail = StoredTail(path)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lines: deque[str] = deque(maxlen=MAX_LINES)
        self._unfinished = ""

    def refresh(self) -> bool:
        """Reads what has been added, and says whether there was anything."""
        if self._tail.skip_to_last(_MAX_BACKLOG_BYTES):
            self._lines.clear()
            self._lines.append(f"… the earlier output is in {self._tail.path}")
            self._unfinished = ""
        text = self._decoder.decode(b"".join(self._tail.chunks()))
        self.add(text)
        return bool(text)

    def add(self, text: str) -> None:
        """Adds text as if it had been printed, as a terminal echoes what is typed."""
        *whole, unfinished = (self._unfinished + text).split("\n")
        self._lines.extend(_as_shown(line) for line in whole[-MAX_LINES:])
        self._unfinished = unfinished[-2 * _MAX_LINE_CHARS :]

    @property
    def lines(self) -> list[str]:
        return [*self._lines, _as_shown(self._unfinished)] if self._unfinished else list(self._lines)


def prompt_in(path: Path, answered_at: float) -> str | None:
    """The output's last line, if it reads like a question and nothing has been printed or typed since."""
    line = StoredTail(path).last_text(200).rpartition("\n")[2]
    if "\r" in line or not _PROMPT.search(plain(line)):
        return None
    try:
        printed_at = (overflow.path if (overflow := overflow_of(path)) else path).stat().st_mtime
    except OSError:
        return None
    return plain(line).strip() if answered_at < printed_at < time.time() - _PROMPT_QUIET_S else None


def _as_shown(line: str) -> str:
    """A line as a terminal would show it: of a progress bar's redraws, only the last."""
    return plain(line.rstrip("\r").rpartition("\r")[2][:_MAX_LINE_CHARS])
