"""Telling the recorder of a mistake in the script."""

from __future__ import annotations

from gputui.probe.watcher import watcher
from gputui.protocol.frames import Frame
from gputui.protocol.mistakes import MistakeKind

_MOST_NAMES = 3


class Mistakes:
    def __init__(self) -> None:
        self.found: set[MistakeKind] = set()

    def add(self, kind: MistakeKind, line: Frame | None, subject: str | None = None) -> None:
        """Sends the first of each kind. `subject` is what analysis/findings/mistakes.py says for it."""
        if kind not in self.found:
            self.found.add(kind)
            watcher.send("mistake", kind=kind, line=line and str(line), subject=subject)


def listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")
