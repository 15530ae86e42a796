"""torch.distributed.pipelining. Only the last stage has a loss, once for each microbatch."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from gputui.probe.patches import loop, report, wrap
from gputui.probe.watcher import watcher


def hook(module: ModuleType) -> None:
    for schedule in (module.PipelineScheduleSingle, module.PipelineScheduleMulti):
        wrap(schedule, "step", _step)
        for name in {"_initialize_stage", "_initialize_stages"} & set(vars(schedule)):
            wrap(schedule, name, _find_shapes)


def _step(original: Any) -> Any:
    def step(self: Any, *arguments: Any, **options: Any) -> Any:
        report(_step_starts, self)
        try:
            return original(self, *arguments, **options)
        finally:
            loop.losses.microbatch_weight = None

    return step


def _find_shapes(original: Any) -> Any:
    """Before its first step a schedule runs a trial, whose loss is not trained on."""

    def find_shapes(self: Any, *arguments: Any, **options: Any) -> Any:
        loop.losses.in_a_trial = True
        try:
            return original(self, *arguments, **options)
        finally:
            loop.losses.in_a_trial = False

    return find_shapes


def _step_starts(schedule: Any) -> None:
    watcher.shortcut = None
    # With `scale_grads` the schedule divides the gradients by the number of microbatches.
    averages = getattr(schedule, "scale_grads", False)
    loop.losses.microbatch_weight = 1 / schedule._n_microbatches if averages else 1.0
    stage = schedule._stage if hasattr(schedule, "_stage") else schedule._stages[0]
    loop.figures.layout.stages = stage.group_size
    if stage.group_size > 1:
        loop.figures.layout.holds_all_weights = False
