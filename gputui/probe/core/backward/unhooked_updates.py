"""Noticing updates that fire no hook: those of a compiled optimizer, and those made by hand.

Within one step, SAM moves the weights too, and an attack clears the gradients. So in a script's first step
such a change is held in doubt, for as long as an optimizer's hook may still follow it.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch

from gputui.probe.core.backward.passes import BackwardKind, Passes
from gputui.torch_private.core import version_of
from gputui.torch_tools import tensors

_MOST_HELD = 50
_LONGEST_HELD_S = 30


class WeightVersions(NamedTuple):
    """The versions of a weight and of its gradient, after a backward pass.

    An update through `.data` shows only in the latter, once the script clears it.
    """

    kind: BackwardKind
    weight: int
    gradient: int | None

    @classmethod
    def of(cls, weight: torch.Tensor | None, kind: BackwardKind) -> WeightVersions | None:
        if weight is None:
            return None
        # After `autograd.grad` the script itself writes the gradients, so their change says nothing.
        gradient = None if kind is BackwardKind.WEIGHT_GRADIENT else weight.grad
        return cls(kind, version_of(weight), None if gradient is None else version_of(gradient))

    def differs_from(self, weight: torch.Tensor | None) -> bool:
        return self != self.of(weight, self.kind)


def is_held_too_long(passes: Passes) -> bool:
    """Whether the changes in doubt are too many, or too far apart, to lie within one step."""
    (_, (_, first_at)), (_, (_, last_at)) = passes.held_ends[0], passes.held_ends[-1]
    return len(passes.held_ends) > _MOST_HELD or last_at - first_at > _LONGEST_HELD_S


class UnhookedUpdates:
    def __init__(self, first_weight: Callable[[], torch.Tensor | None]) -> None:
        self._first_weight = first_weight
        self._mark: WeightVersions | None = None
        self._sampled: weakref.ref[torch.Tensor] | None = None
        self._stretches: deque[list[torch.Tensor]] = deque(maxlen=16)
        """For each stretch of passes whose update was overdue: some weights at its start and at its end."""

    def after_pass(self, kind: BackwardKind) -> None:
        self._mark = WeightVersions.of(self._first_weight(), kind)

    def happened(self) -> bool:
        """Whether a weight or its gradient has changed since the last pass. Each change counts once."""
        if self._mark is None or not self._mark.differs_from(self._first_weight()):
            return False
        self._mark = None
        return True

    def note_overdue_pass(self, *, is_first: bool) -> None:
        """Samples the weights, since passes that no update follows may be an evaluation's, or training."""
        if (weight := self._first_weight()) is None:
            return
        sample = tensors.first_values(weight)
        is_another_weight = self._sampled is None or self._sampled() is not weight
        self._sampled = weakref.ref(weight)
        if is_first or is_another_weight or not self._stretches:
            self._stretches.append([sample, sample])
        else:
            self._stretches[-1][1] = sample

    def count_missed(self) -> int:
        """In how many such stretches the weights changed. It waits for the device, so it is for the end."""
        missed = sum(not torch.equal(first, last.to(first)) for first, last in self._stretches)
        self._stretches.clear()
        return missed
