"""Counting the calls of modules in a few steps. Where that varies, as with episodes, so does the work.

The first of those steps also shows the precision that the modules run in.
"""

from __future__ import annotations

import torch
from torch.nn.modules.conv import _ConvNd
from torch.nn.parameter import is_lazy

from gputui.probe.steps.forward import ModuleCalls
from gputui.probe.steps.tracker import WARMUP_STEPS, StepTracker
from gputui.probe.watcher import watcher
from gputui.protocol.facts import Facts
from gputui.protocol.series import StepSeries

_GROWTH = 1.3
"""Counting slows a step a little, so the counted ones lie further and further apart."""


class CallCount:
    def __init__(self, calls: ModuleCalls) -> None:
        self._calls = calls
        self._count = 0
        self._precision: Facts | None = Facts()
        """What the first counted step shows, until that has been sent."""
        self._fp32_lead = 0
        """In that step, how many more of the layers' weights are in fp32 than in another type."""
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
            if self._precision is not None and self._count:
                in_fp32 = self._fp32_lead > 0 and not self._precision.autocasts
                watcher.facts(self._precision._replace(computes_in_fp32=in_fp32))
                self._precision = None
        is_due = self._after_step is None and tracker.times_phases and steps_made >= self._due_after
        if is_due and self._calls.listen(self._called):
            self._count, self._after_step, self._due_after = 0, tracker.clock.steps, steps_made * _GROWTH

    def _called(self, module: torch.nn.Module) -> None:
        self._count += 1
        if self._precision is not None:
            for one in module._parameters.values():
                if one is not None and not is_lazy(one) and one.dim() > 1:
                    self._fp32_lead += one.numel() if one.dtype == torch.float32 else -one.numel()
            weight = module._parameters.get("weight")
            convolves = isinstance(module, _ConvNd) and weight is not None and weight.dtype == torch.float32
            self._precision = Facts(
                autocasts=self._precision.autocasts or torch.is_autocast_enabled(),
                fp32_convolutions=self._precision.fp32_convolutions or convolves,
            )
