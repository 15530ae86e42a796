"""What is recorded of a script beside its losses and times: samples, learning rate, and size of the job."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import torch

from gputui.probe import link, modules
from gputui.probe.counting import parameters
from gputui.probe.counting.counter import WorkCounter
from gputui.probe.device import describe_weights
from gputui.probe.steps import tensors
from gputui.probe.steps.batches import Batches
from gputui.probe.steps.forward import ModuleCalls
from gputui.probe.steps.layout import Layout
from gputui.probe.steps.optimizers import weights_of
from gputui.probe.steps.tracker import StepTracker
from gputui.probe.watcher import watcher
from gputui.protocol.facts import Facts
from gputui.protocol.series import StepSeries

_STEPS_TO_TAKE_A_TURN = 20
"""An optimizer whose first update comes later belongs to another model, as in cross-validation."""


class Figures:
    def __init__(self, calls: ModuleCalls) -> None:
        self.batches = Batches()
        self.layout = Layout()
        self.counter = WorkCounter(calls)
        self._has_counted_batches = self._said_from_inputs = False
        self._trained: dict[int, int] = {}
        """The size of each weight that is trained, by its id."""
        self._sized_optimizers: set[int] = set()
        self._said_uncountable = False

    def describe(self, weights: list[torch.Tensor]) -> None:
        facts, layout = describe_weights(weights)._replace(item="samples"), self.layout
        self._trained, self._sized_optimizers = {}, set()
        if not layout.holds_all_weights:
            facts = facts._replace(parameters=layout.parameters, total_parameters=layout.total_parameters)
        elif weights:
            sizes = self._count_parameters(weights)
            facts = facts._replace(parameters=sizes.parameters, total_parameters=sizes.total_parameters)
        if layout.splits_the_model(weights):
            self.counter.turn_off()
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
            self._has_counted_batches = True
        if not alone and id(optimizer) not in self._sized_optimizers:
            self._count_another_optimizer(tracker, optimizer)
        # Optimizers that all update after the same passes take no turns, and only the first comes here.
        self._add_work(tracker, alone=alone or len(self._sized_optimizers) < 2)
        self.say_if_uncountable()
        if optimizer is not None and StepSeries.LR not in values:
            rate = optimizer.param_groups[0].get("lr")
            if isinstance(rate, (int, float)):
                values[StepSeries.LR] = rate
            elif isinstance(rate, torch.Tensor) and alone:
                tracker.add_scalar(StepSeries.LR, tensors.keep_logged(rate, watcher.gpu))

    def _add_work(self, tracker: StepTracker, *, alone: bool) -> None:
        from_inputs = not self._has_counted_batches
        self.counter.add_to_step(tracker, alone=alone, wants_samples=from_inputs)
        if from_inputs != self._said_from_inputs and StepSeries.SAMPLES in tracker.values:
            self._said_from_inputs = from_inputs
            watcher.facts(Facts(samples_from_inputs=from_inputs))

    def _count_parameters(self, weights: Iterable[torch.Tensor]) -> Facts:
        """Adds those that are trained to the ones known. An optimizer may hold frozen weights too."""
        self._trained.update({id(one): parameters.size_of(one) for one in weights if one.requires_grad})
        total = parameters.total(modules.all_modules(), self._trained)
        return Facts(parameters=sum(self._trained.values()), total_parameters=total or None)

    def _count_another_optimizer(self, tracker: StepTracker, optimizer: Any) -> None:
        """Where optimizers take turns, each one's weights may be frozen during the others' turns."""
        self._sized_optimizers.add(id(optimizer))
        new = [one for one in weights_of(optimizer) if one.requires_grad and id(one) not in self._trained]
        if new and self.layout.holds_all_weights and tracker.clock.steps < _STEPS_TO_TAKE_A_TURN:
            watcher.facts(self._count_parameters(new))

    def say_if_uncountable(self) -> None:
        if not (self.batches.countable or self._said_uncountable):
            self._said_uncountable = True
            watcher.facts(Facts(samples_unknown=True))


def _has_chosen_the_cpu() -> bool:
    """Whether a script whose loss is on the CPU has hidden the GPUs, or does other work on one."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return True
    return torch.cuda.is_initialized() and torch.cuda.max_memory_allocated() > 0
