"""Marks the phases of the steps that are timed: data, forward, backward, optimizer, and all else."""

from __future__ import annotations

from threading import get_ident
from types import FrameType

import torch

from gputui.probe.core.recording import Recording
from gputui.probe.core.script import Script
from gputui.probe.core.steps.tracker import StepTracker
from gputui.protocol.series import Phase


class Phases:
    def __init__(self, recording: Recording, script: Script) -> None:
        self._recording, self._script = recording, script

    def tracker(self) -> StepTracker | None:
        """The tracker, if the calling thread may mark phases now."""
        script = self._script
        may_mark = get_ident() == script.thread and not (self._recording.capture or script.several_threads)
        return self._recording.tracker if may_mark else None

    def mark(self, phase: Phase, then: str = "") -> None:
        """Gives the time since the last mark to a phase, if this step is being timed."""
        tracker = self._recording.tracker
        if tracker and tracker.times_phases and self.tracker():
            tracker.clock.mark(phase, then=then)

    def time_this_step(self, tracker: StepTracker) -> None:
        if not tracker.times_phases:
            tracker.times_phases = True
            self._recording.loop.leave_fast_path()
            self.await_forward()

    def await_forward(self) -> None:
        """The next call of any module with gradients on starts the forward phase."""
        self._script.module_calls.listen(self._module_called, self._recording.turn_off)

    def stop_awaiting_forward(self) -> None:
        self._script.module_calls.forget(self._module_called)

    def _module_called(self, module: torch.nn.Module, frame: FrameType) -> None:
        if torch.is_grad_enabled():
            self.stop_awaiting_forward()
            self._recording.guard(self.mark, Phase.OTHER, Phase.FORWARD)
