"""Marking the phases of a timed step, and what a script's loaders mean for them."""

from __future__ import annotations

from threading import get_ident
from typing import Any

from gputui.probe.steps.batches import Batches
from gputui.probe.steps.forward import ForwardWatch, ModuleCalls
from gputui.probe.steps.pauses import Pauses
from gputui.probe.steps.tracker import StepTracker
from gputui.probe.steps.updates import Habits, Updates
from gputui.probe.watcher import guarded, watcher
from gputui.protocol.series import Phase


class Marks:
    def __init__(self, habits: Habits, calls: ModuleCalls) -> None:
        self.thread: int | None = None
        """The thread of the latest pass."""
        self.forward = ForwardWatch(calls, guarded(lambda: self.set(Phase.OTHER, then=Phase.FORWARD)))
        self.pauses = Pauses(self.tracker, self.forward, calls)
        self._habits = habits

    def set(self, phase: Phase, then: str = "") -> None:
        """Gives the time since the last mark to a phase, if this step is being timed."""
        if watcher.tracker and watcher.tracker.times_phases and (tracker := self.tracker()):
            tracker.clock.mark(phase, then=then)

    def tracker(self) -> StepTracker | None:
        """The tracker, if the calling thread may mark phases now."""
        may_mark = get_ident() == self.thread and not (watcher.capturing or self._habits.several_threads)
        return watcher.tracker if may_mark else None


class BetweenSteps:
    """Follows the loaders and `eval()`. Each may be the first sign that a step has ended with no hook."""

    def __init__(self, habits: Habits, marks: Marks, updates: Updates, batches: Batches) -> None:
        self._habits, self._marks, self._updates, self._batches = habits, marks, updates, batches

    def loader_starts(self) -> None:
        self._end_a_silent_step()
        self._marks.pauses.loader_starts()

    def loader_started(self) -> None:
        self._marks.set(Phase.DATA)

    def before_fetch(self) -> None:
        tracker = watcher.tracker
        if tracker and get_ident() == self._marks.thread and not watcher.capturing:
            tracker.has_loader = self._updates.has_fetched = True
            if not self._habits.saw_update:
                self._updates.end_if_silent(tracker)
            if tracker.times_phases:
                self._marks.set(Phase.OTHER, then=Phase.DATA)
                self._marks.pauses.fetches()

    def loader_ended(self, iterator: Any) -> None:
        self._batches.exhausted(iterator)
        self._marks.pauses.loader_ended(is_the_trainings=self._batches.has_trained_on(iterator))

    def switched_to_eval(self) -> None:
        self._end_a_silent_step()
        self._marks.pauses.switched_to_eval()

    def _end_a_silent_step(self) -> None:
        if not self._habits.saw_update and (tracker := self._marks.tracker()) and tracker.has_stepped:
            self._updates.end_if_silent(tracker)
