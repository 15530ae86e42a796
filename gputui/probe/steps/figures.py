"""What is recorded of a script beside its losses and times: samples, learning rate, and size of the job."""

from __future__ import annotations

import os
from typing import Any

import torch

from gputui.probe import link
from gputui.probe.device import describe_weights
from gputui.probe.steps import tensors
from gputui.probe.steps.batches import Batches
from gputui.probe.steps.layout import Layout
from gputui.probe.steps.tracker import StepTracker
from gputui.probe.watcher import watcher
from gputui.protocol.facts import Facts
from gputui.protocol.series import StepSeries


class Figures:
    def __init__(self) -> None:
        self.batches = Batches()
        self.layout = Layout()
        self._said_uncountable = False

    def describe(self, weights: list[torch.Tensor]) -> None:
        facts, layout = describe_weights(weights)._replace(item="samples"), self.layout
        if not layout.holds_all_weights:
            facts = facts._replace(parameters=layout.parameters)
        if (world_size := link.rank_and_size()[1]) > 1:
            replicas = layout.count_replicas(world_size, self.batches.data_shards, weights)
            facts = facts._replace(replicas=replicas, replicas_unknown=replicas is None)
        if watcher.device is not None and watcher.device.type == "cpu":
            facts = facts._replace(cpu_by_choice=_has_chosen_the_cpu())
        watcher.facts(facts)

    def add_to_step(self, tracker: StepTracker, optimizer: Any, *, alone: bool) -> None:
        """`alone` says that no other optimizer takes a turn in the step."""
        values = tracker.values
        if samples := self.batches.take():
            values[StepSeries.SAMPLES] = values.get(StepSeries.SAMPLES, 0) + samples
        self.say_if_uncountable()
        if optimizer is not None and StepSeries.LR not in values:
            rate = optimizer.param_groups[0].get("lr")
            if isinstance(rate, (int, float)):
                values[StepSeries.LR] = rate
            elif isinstance(rate, torch.Tensor) and alone:
                tracker.add_scalar(StepSeries.LR, tensors.keep_logged(rate, watcher.gpu))

    def say_if_uncountable(self) -> None:
        if not (self.batches.countable or self._said_uncountable):
            self._said_uncountable = True
            watcher.facts(Facts(samples_unknown=True))


def _has_chosen_the_cpu() -> bool:
    """Whether a script whose loss is on the CPU has hidden the GPUs, or does other work on one."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return True
    return torch.cuda.is_initialized() and torch.cuda.max_memory_allocated() > 0
