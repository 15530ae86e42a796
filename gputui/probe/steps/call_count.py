"""Counting the calls of modules in a few steps. Where that varies, as with episodes, so does the work."""

from __future__ import annotations

from gputui.probe.steps.forward import ModuleCalls
from gputui.probe.steps.tracker import WARMUP_STEPS, StepTracker
from gputui.protocol.series import StepSeries

_GROWTH = 1.3
"""Counting slows a step a little, so the counted ones lie further and further apart."""


class CallCount:
    def __init__(self, calls: ModuleCalls) -> None:
        self._calls = calls
        self._count = 0
        self._after_step: int | None = None
        """While it counts, the step before the counted one."""
        self._due_after: float = WARMUP_STEPS

    def before_a_step_ends(self, tracker: StepTracker) -> None:
        if self._after_step == tracker.clock.steps:
            tracker.values[StepSeries.MODULE_CALLS] = self._count

    def after_an_update(self, tracker: StepTracker, steps_made: int) -> None:
        if self._after_step not in (None, tracker.clock.steps):
            self._calls.forget(self._called)
            self._after_step = None
        is_due = self._after_step is None and tracker.times_phases and steps_made >= self._due_after
        if is_due and self._calls.listen(self._called):
            self._count, self._after_step, self._due_after = 0, tracker.clock.steps, steps_made * _GROWTH

    def _called(self, module: object) -> None:
        self._count += 1
