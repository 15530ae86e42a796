"""Noticing updates that fire no hook: those of a compiled optimizer, and those made by hand."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import torch

from gputui.probe.steps import tensors


class SilentUpdates:
    def __init__(self, first_weight: Callable[[], torch.Tensor | None]) -> None:
        self._first_weight = first_weight
        self._state_after_pass: tuple[int, int | None] | None = None
        self._stretches: deque[list[torch.Tensor]] = deque(maxlen=16)
        """For each stretch of passes whose update was overdue: some weights at its start and at its end."""

    def after_pass(self) -> None:
        self._state_after_pass = self._state()

    def happened(self) -> bool:
        """Whether a weight or its gradient has changed since the last pass. Each change counts once."""
        before, now = self._state_after_pass, self._state()
        if before is None or before == now:
            return False
        self._state_after_pass = now
        return True

    def note_overdue_pass(self, *, is_first: bool) -> None:
        """Samples the weights, since passes that no update follows may be an evaluation's, or training."""
        if (weight := self._first_weight()) is None:
            return
        sample = tensors.first_values(weight)
        if is_first or not self._stretches:
            self._stretches.append([sample, sample])
        else:
            self._stretches[-1][1] = sample

    def count_missed(self) -> int:
        """In how many such stretches the weights changed. It waits for the device, so it is for the end."""
        missed = sum(not torch.equal(first, last.to(first)) for first, last in self._stretches)
        self._stretches.clear()
        return missed

    def _state(self) -> tuple[int, int | None] | None:
        """The versions of a weight and of its gradient. An update through `.data` shows only in the last."""
        if (weight := self._first_weight()) is None:
            return None
        return weight._version, None if weight.grad is None else weight.grad._version
