"""Runs an optimizer's update apart from the script's optimizer, and compares two updates."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_TOLERANCE = 1e-3
"""As a share of the update, beside the rounding of the weight itself."""


class DetachedUpdate:
    """The update of one group of weights, with none of the optimizer's hooks."""

    def __init__(
        self,
        optimizer: Optimizer,
        group: Mapping[str, Any],
        weights: Sequence[Tensor],
        states: Sequence[dict[str, Any]],
    ) -> None:
        """The weights have their gradients."""
        self.weights, self.states = list(weights), list(states)
        self.optimizer = object.__new__(type(optimizer))
        self.optimizer.defaults = optimizer.defaults
        self.optimizer.param_groups = [{**group, "params": self.weights}]
        self.optimizer.state = defaultdict(dict, zip(weights, states))

    @classmethod
    def on_copies(
        cls, optimizer: Optimizer, group: Mapping[str, Any], weights: Sequence[Tensor]
    ) -> DetachedUpdate:
        copies, states = [], []
        for weight in weights:
            copies.append(weight.detach().clone())
            copies[-1].grad = None if weight.grad is None else weight.grad.detach().clone()
            state = optimizer.state.get(weight, {})
            states.append(
                {name: value.clone() if torch.is_tensor(value) else value for name, value in state.items()}
            )
        return cls(optimizer, group, copies, states)

    def run(self) -> None:
        with torch.no_grad():
            inspect.unwrap(type(self.optimizer).step)(self.optimizer)


def updates_agree(before: Sequence[Tensor], found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Weights that the plain update makes NaN are not compared."""
    flaws = []
    for start, one, other in zip(before, found, expected):
        start, one, other = start.detach(), one.detach(), other.detach()
        apart, step, size = (values.float().norm() for values in (one - other, other - start, other))
        allowed = _TOLERANCE * step + 2 * torch.finfo(other.dtype).eps * (size + 8 * step)
        flaws.append((~(apart <= allowed) & allowed.isfinite()).to(before[0].device))
    return not (flaws and torch.stack(flaws).any())
