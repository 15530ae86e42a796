"""Sends the size of a job: its trained and its frozen parameters, and how many replicas its ranks make."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from gputui.probe.core.observer import NEVER, Observer, ObserverContext, Turn
from gputui.probe.core.script.optimizers import weights_of
from gputui.probe.core.steps.tracker import StepTracker
from gputui.protocol.facts import Facts
from gputui.torch_tools import modules
from gputui.torch_tools.device import describe_weights
from gputui.torch_tools.process import rank_and_size

_STEPS_TO_TAKE_A_TURN = 20
"""An optimizer whose first update comes later belongs to another model, as in cross-validation."""
_COPY_NAME = re.compile(
    r"(^|_)(ema|swa|target|teacher|momentum|ref|reference|averaged)(_|\d|$)", re.IGNORECASE
)


class JobSize(Observer):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._trained: dict[int, int] = {}
        """The size of each weight that is trained, by its id."""
        self._counted_optimizers: set[int] = set()
        self._described_for: StepTracker | None = None

    def next_needed_step(self) -> int:
        return NEVER

    def turn_ends(self, turn: Turn) -> None:
        if turn.tracker is not self._described_for:  # A process may train again, or move to a GPU.
            self._described_for = turn.tracker
            self._describe(list(self.script.optimizers.weights()))
        elif turn.optimizer and id(turn.optimizer) not in self._counted_optimizers:
            # Where optimizers take turns, each one's weights may be frozen during the others' turns.
            self._counted_optimizers.add(id(turn.optimizer))
            trained = [weight for weight in weights_of(turn.optimizer) if weight.requires_grad]
            new = [weight for weight in trained if id(weight) not in self._trained]
            takes_turns = (
                len(self.script.optimizers.alive) > 1 and turn.tracker.clock.steps < _STEPS_TO_TAKE_A_TURN
            )
            if new and takes_turns and self.script.layout.holds_all_weights:
                self.recording.facts(self._count_parameters(new))

    def _describe(self, weights: list[Tensor]) -> None:
        facts, layout = describe_weights(weights)._replace(item="samples"), self.script.layout
        self._trained, self._counted_optimizers = {}, set()
        if not layout.holds_all_weights:
            facts = facts._replace(parameters=layout.parameters, total_parameters=layout.total_parameters)
        elif weights:
            sizes = self._count_parameters(weights)
            facts = facts._replace(parameters=sizes.parameters, total_parameters=sizes.total_parameters)
        if (world_size := rank_and_size()[1]) > 1:
            replicas = layout.count_replicas(world_size, self.script.batches.data_shards, weights)
            facts = facts._replace(replicas=replicas, replicas_unknown=replicas is None)
        if self.recording.device is not None and self.recording.device.type == "cpu":
            facts = facts._replace(cpu_by_choice=_has_chosen_the_cpu())
        self.recording.facts(facts)

    def _count_parameters(self, weights: Iterable[Tensor]) -> Facts:
        """Adds those that are trained to the ones known. An optimizer may hold frozen weights too."""
        self._trained.update({id(weight): _size_of(weight) for weight in weights if weight.requires_grad})
        total = _total_size(modules.all_modules(), self._trained)
        return Facts(parameters=sum(self._trained.values()), total_parameters=total or None)


def _has_chosen_the_cpu() -> bool:
    """Whether a script whose loss is on the CPU has hidden the GPUs, or does other work on one."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return True
    return torch.cuda.is_initialized() and torch.cuda.max_memory_allocated() > 0


def _size_of(weight: Tensor) -> int:
    """The number of its values. bitsandbytes packs several into one element."""
    unpacked = getattr(getattr(weight, "quant_state", None), "shape", None)
    return int(math.prod(unpacked) if unpacked else weight.numel())


def _total_size(layers: Collection[nn.Module], trained: dict[int, int]) -> int:
    """The size of the models that hold the trained weights, whose sizes are given by their ids.

    A weight that is tied counts once. A model that holds none, such as a teacher, is left out. So is a
    frozen copy inside one that does.
    """
    inner = {id(child) for layer in layers for child in modules.children(layer).values()}
    found: dict[int, Tensor] = {}
    for root in layers:
        if id(root) not in inner and not trained.keys().isdisjoint(_weights(root)):
            _collect(root, trained, found, set())
    frozen = [
        weight for key, weight in found.items() if key not in trained and not nn.parameter.is_lazy(weight)
    ]
    return sum(trained.values()) + sum(map(_size_of, frozen))


def _weights(module: nn.Module) -> dict[int, Tensor]:
    return {
        id(weight): weight
        for part in modules.parts_of(module)
        for weight in modules.own_weights(part).values()
    }


def _collect(module: nn.Module, trained: dict[int, int], found: dict[int, Tensor], seen: set[int]) -> None:
    seen.add(id(module))
    found.update({id(weight): weight for weight in modules.own_weights(module).values()})
    children = modules.children(module)
    weights = {name: _weights(child) for name, child in children.items()}
    learners = [own for own in weights.values() if not trained.keys().isdisjoint(own)]
    # In a stack of equal blocks, a frozen one is no copy of a trained one.
    is_a_stack = isinstance(module, (nn.ModuleList, nn.Sequential))
    for name, child in children.items():
        if not trained.keys().isdisjoint(weights[name]):
            if id(child) not in seen:
                _collect(child, trained, found, seen)
        elif is_a_stack or not _is_a_copy(name, weights[name], learners, trained):
            found.update(weights[name])


def _is_a_copy(
    name: str, frozen: dict[int, Tensor], learners: list[dict[int, Tensor]], trained: dict[int, int]
) -> bool:
    shapes = _shapes(frozen)
    twins = [learner for learner in learners if _shapes(learner) == shapes]
    has_layers = sum(len(shape) > 1 for shape in shapes) > 1
    if _COPY_NAME.search(name):
        return bool(twins) or has_layers
    return has_layers and any(trained.keys() <= twin.keys() for twin in twins)


def _shapes(weights: dict[int, Tensor]) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in weights.values() if not nn.parameter.is_lazy(weight)]
