"""An odd group of accumulated passes, as at an epoch's end. Its sum is not the loss that the script has.

A script that divides each loss by 4 goes on doing so when only one batch is left. Such a group is scaled to
the usual size. Trainer divides by the number that are left, or by their tokens, and its sum is right as it
is.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, NamedTuple

import torch

from gputui.probe.core.steps.readout import Scalar, times
from gputui.probe.core.steps.tracker import StepTracker
from gputui.protocol.series import StepSeries
from gputui.torch_private.core import saved_operand

_VARIES = math.nan
"""As a divisor: a tensor that cannot be read here. It equals no other."""


def divisor_of(loss: object) -> float | None:
    """What a loss was divided by in its last operations, if anything. Call it before the backward pass."""
    node: Any = loss.grad_fn if type(loss) is torch.Tensor else None
    divisor = None
    while (kind := type(node).__name__) in ("DivBackward0", "MulBackward0"):
        (source, _), (other_source, _) = node.next_functions
        other = saved_operand(node) if other_source is None else None
        if type(other) is not torch.Tensor or not other.is_cpu or other.dim() or not (number := other.item()):
            return _VARIES
        divisor = (divisor or 1) * (number if kind == "DivBackward0" else 1 / number)
        node = source
    return divisor


class _FirstGroup(NamedTuple):
    step: int
    losses: list[Scalar]


class Accumulation:
    """The groups of passes of one optimizer's updates."""

    def __init__(self) -> None:
        self.usual_size = 1
        self.unseen_groups = 0
        """Usual ones that the fast path has taken. Left uncounted, odd ones would come to look usual."""
        self._divisor: float | None = None
        """That of the groups of the usual size."""
        self._sizes: Counter[int] = Counter()
        """How many groups there have been of each size."""
        self._first: _FirstGroup | None = None

    def scaled(
        self, tracker: StepTracker, losses: list[Scalar], divisor: float | None, *, have_own_batches: bool
    ) -> list[Scalar]:
        """The losses of the next group, as they count towards its step."""
        size, first, is_like_the_others = len(losses), self._first, divisor == self._divisor
        is_the_first = not self._sizes
        self._first = _FirstGroup(tracker.clock.steps + 1, losses) if is_the_first else None
        self._sizes[size] += 1
        self._sizes[self.usual_size] += self.unseen_groups
        self.unseen_groups = 0
        if (self._sizes[size], size) >= (self._sizes[self.usual_size], self.usual_size):
            self.usual_size, self._divisor = size, divisor
        if not (is_like_the_others and self._accumulates(divisor, have_own_batches)):
            return losses
        # With `if i % 4 == 0`, the very first group is the short one.
        if first and 0 < len(first.losses) < size and not tracker.has_several_optimizers:
            tracker.clock.annotate(
                first.step, [(StepSeries.LOSS, loss) for loss in self._to_size(first.losses)]
            )
        return self._to_size(losses) if size and size != self.usual_size else losses

    def _accumulates(self, divisor: float | None, have_own_batches: bool) -> bool:
        """As opposed to making a pass for each of several terms of one loss."""
        if self.usual_size < 2 or divisor is None:
            return self.usual_size > 1 and have_own_batches
        whole = round(divisor)
        is_a_count = whole > 1 and math.isclose(divisor, whole, rel_tol=1e-6)
        return is_a_count and not (whole % self.usual_size and self.usual_size % whole)

    def _to_size(self, losses: list[Scalar]) -> list[Scalar]:
        return [times(loss, self.usual_size / len(losses)) for loss in losses]
