"""The progress line of a command that waits."""

import sys
import time

from gputui.cli.outlet import LossyTerminal
from gputui.report.text.lines import Line, fit

LOGGED_EVERY_S = 5.0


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
            self._stage, self._logged_at = stage, now

    def clear(self) -> None:
        if self._drawn:
            self._terminal.write("\r\x1b[K")
            self._drawn = False

    def say(self, line: Line) -> None:
        self.clear()
        self._terminal.print([line])
