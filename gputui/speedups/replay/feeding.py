"""How a call's tensors get into a graph's own, and how its results come out."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils import deterministic

from gputui.speedups.check.rehearsal import Pass
from gputui.speedups.check.values import Flat


class Feeder:
    """For calls that all have the same shapes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The graph's inputs. One on the host is a constant of the graph."""
        return [
            empty(tensor.shape, tensor) if tensor.device == self.device else tensor.clone()
            for tensor in tensors
        ]

    def fill(self, inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        for own, given in zip(inputs, tensors):
            own.copy_(given)

    def run(self, forward: Pass, inputs: list[Tensor]) -> Flat:
        return forward(inputs)

    def excess(self, tensors: Sequence[Tensor]) -> int:
        """By how many positions the graph is longer than a call."""
        return 0

    def trimmed(self, place: int, output: Tensor, excess: int) -> Tensor:
        """The part of an output, or of its gradient, that is the call's."""
        return output

    def as_pass(self, forward: Pass) -> Pass:
        """What its graph does, with no graph."""

        def padded(tensors: list[Tensor]) -> Flat:
            inputs, excess = self.allocate(tensors), self.excess(tensors)
            self.fill(inputs, tensors)
            outputs = self.run(forward, inputs)
            trimmed = [self.trimmed(place, output, excess) for place, output in enumerate(outputs.tensors)]
            return Flat(outputs.layout, trimmed)

        return padded


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """With no kernel. In deterministic mode torch would fill it, and so each replay would."""
    fills, deterministic.fill_uninitialized_memory = deterministic.fill_uninitialized_memory, False  # type: ignore[attr-defined]
    try:
        if tuple(shape) == like.shape and dtype is None:
            return torch.empty_like(like)
        return like.new_empty(shape, dtype=dtype)
    finally:
        deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
