"""The base class of the observers that look for a mistake in the script."""

from __future__ import annotations

from gputui.probe.core.observer import Observer, ObserverContext
from gputui.protocol.frames import Frame
from gputui.protocol.mistakes import MistakeKind

COMPARED_BATCHES = 4
"""So many of each rank's first batches have their checksums sent."""
_MOST_NAMES = 3


class Inspection(Observer):
    is_per_training = True

    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self.found: set[MistakeKind] = set()

    def report(self, kind: MistakeKind, line: Frame | None, subject: str | None = None) -> None:
        """Sends the first of each kind. `subject` goes into the words of its finding."""
        if kind not in self.found:
            self.found.add(kind)
            self.recording.send("mistake", kind=kind, line=line and str(line), subject=subject)

    def only_losses_wanted(self) -> None:
        self.unsubscribe()


def listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")
