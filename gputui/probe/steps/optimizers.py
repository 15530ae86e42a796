"""A script's optimizers, held weakly so that the script can free them, and their weights."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, cast

import torch

from gputui.probe.steps import tensors

STEP_CODES = {torch.optim.Optimizer.profile_hook_step(lambda: None).__code__}
"""The functions inside which an update runs. An integration adds its library's."""


def updates_under_way() -> int:
    """How many calls of `step` this thread is inside. No hook tells when one has raised."""
    frame: FrameType | None = sys._getframe()
    depth = 0
    while frame:
        if frame.f_code in STEP_CODES:
            depth += 1
        frame = frame.f_back
    return depth


class Optimizers:
    def __init__(self) -> None:
        self.alive: dict[int, weakref.ref[Any]] = {}
        """By id."""

    def add(self, optimizer: Any) -> None:
        key = id(optimizer)
        self.alive[key] = weakref.ref(optimizer, lambda _: self.alive.pop(key, None))

    def all(self) -> list[Any]:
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
    return {key: one for key, one in by_id.items() if one.requires_grad or one.grad is not None} or by_id


def can_change_weights(optimizer: Any) -> bool:
    """False for an update that does nothing. A checkpoint's loader makes one, to create the state."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    if all(isinstance(rate, (int, float)) and rate == 0 for rate in rates):
        return False
    return any(weight.grad is not None for weight in weights_of(optimizer))


def weights_of(optimizer: Any) -> Iterator[torch.Tensor]:
    weights = (weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"])
    return (weight for weight in weights if tensors.is_real(weight))
