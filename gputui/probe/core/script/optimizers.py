"""A script's optimizers, held weakly so that the script can free them, and their weights."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import cast

import torch
from torch.optim import Optimizer

from gputui.torch_tools import tensors

STEP_CODES = {Optimizer.profile_hook_step(lambda: None).__code__}
"""The functions inside which an update runs. An integration adds its library's."""


def updates_under_way() -> int:
    """How many calls of `step` this thread is inside. No hook tells when one has raised."""
    return sum(frame.f_code in STEP_CODES for frame, _ in traceback.walk_stack(sys._getframe()))


class Optimizers:
    def __init__(self) -> None:
        self.alive: dict[int, weakref.ref[Optimizer]] = {}
        """By id."""
        self.pass_count = 0
        self.passes_at_update: dict[int, int] = {}
        """By each one's id: the count of all backward passes when it last updated, or was made."""

    def add(self, optimizer: Optimizer) -> None:
        key = id(optimizer)
        self.alive[key] = weakref.ref(optimizer, lambda _: self.alive.pop(key, None))

    def all(self) -> list[Optimizer]:
        return [
            optimizer for reference in list(self.alive.values()) if (optimizer := reference()) is not None
        ]

    def weights(self) -> Iterator[torch.Tensor]:
        return (weight for optimizer in self.all() for weight in weights_of(optimizer))

    def first_weight(self, optimizer_id: int | None = None) -> torch.Tensor | None:
        """The first that is trained: by the optimizer with this id, or else by any."""
        optimizer = self.alive[optimizer_id]() if optimizer_id in self.alive else None
        first = optimizer.param_groups[0]["params"][:1] if optimizer else ()
        if first and first[0].requires_grad:  # Nearly always, and it saves going through them.
            return cast("torch.Tensor", first[0])
        weights = weights_of(optimizer) if optimizer else self.weights()
        return next((weight for weight in weights if weight.requires_grad), None)


def trained_weights(weights: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """The weights that an update can change, by id. If there is none, all of them."""
    by_id = {id(weight): weight for weight in weights}
    trained = {
        key: weight for key, weight in by_id.items() if weight.requires_grad or weight.grad is not None
    }
    return trained or by_id


def gradients_of(weights: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    return {key: weight.grad for key, weight in weights.items() if weight.grad is not None}


def can_change_weights(optimizer: Optimizer) -> bool:
    """False for an update that does nothing. A checkpoint's loader makes one, to create the state."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    if all(isinstance(rate, (int, float)) and rate == 0 for rate in rates):
        return False
    return any(weight.grad is not None for weight in weights_of(optimizer))


def weights_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    weights = (weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"])
    return (weight for weight in weights if tensors.is_real(weight))
