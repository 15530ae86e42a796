"""torch's schedulers of the learning rate. Many are told how long the job is."""

from __future__ import annotations

from types import ModuleType

from gputui.probe.patches import call_after, loop


def hook(module: ModuleType) -> None:
    # Not around `step`, which runs at each step, nor around `__init__`, whose warnings name their caller.
    call_after(module.LRScheduler, "_initial_step", loop.lengths.scheduler_made, needed=False)
    call_after(module.SequentialLR, "__init__", loop.lengths.scheduler_made, needed=False)
