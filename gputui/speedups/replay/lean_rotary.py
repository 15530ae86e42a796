"""Llama's rotary position embedding in two kernels a tensor, forward and backward, where it takes five."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gputui.torch_tools.patching import AnyFunction

FUNCTION = "apply_rotary_pos_emb"
"""Each model's file in transformers has its own copy, and some pair the channels in another way."""


def files_that_have_it(classes: Iterable[type]) -> list[ModuleType]:
    names = {kind.__module__ for kind in classes if kind.__module__.startswith("transformers.models.")}
    files = (sys.modules[name] for name in sorted(names))
    return [file for file in files if hasattr(file, FUNCTION) and _is_llamas(getattr(file, FUNCTION))]


@functools.cache
def _is_llamas(function: AnyFunction) -> bool:
    numbers = torch.linspace(-1, 2, 96, device="cpu", dtype=torch.float32).sin()
    query, key = numbers.view(2, 1, 2, 3, 8)
    cos, sin = numbers[:48].flip(0).view(2, 1, 3, 8)
    try:
        theirs, ours = function(query, key, cos, sin), Rotary()(query, key, cos, sin) or ()
        return len(theirs) == len(ours) and all(
            torch.allclose(one, other, atol=1e-6) for one, other in zip(theirs, ours)
        )
    except (TypeError, RuntimeError):
        return False


class Rotary:
    """For one forward pass, in which all layers get the same angles."""

    def __init__(self) -> None:
        self._matrices: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}

    def __call__(self, *args: Tensor, **kwargs: object) -> tuple[Tensor, Tensor] | None:
        if kwargs or len(args) != 4:
            return None
        query, key, cos, sin = args
        if cos.requires_grad or sin.requires_grad or cos.dim() != 3 or cos.shape[-1] != query.shape[-1]:
            return None
        if (angles := (id(cos), id(sin))) not in self._matrices:  # They are kept, so their ids stay theirs.
            self._matrices[angles] = _matrix(cos, sin), cos, sin
        matrix = self._matrices[angles][0]
        return _rotate(query, matrix), _rotate(key, matrix)


def _matrix(cos: Tensor, sin: Tensor) -> Tensor:
    """Its axes are batch, head, position, the half that is written, the half that is read, and channel."""
    (cos_low, cos_high), (sin_low, sin_high) = cos.chunk(2, dim=-1), sin.chunk(2, dim=-1)
    entries = torch.stack([cos_low, -sin_low, sin_high, cos_high], dim=-2)
    return torch.unflatten(entries, -2, (2, 2)).unsqueeze(1)


def _times(matrix: Tensor, vectors: Tensor) -> Tensor:
    low, high = torch.unflatten(vectors, -1, (2, -1)).chunk(2, dim=-2)
    return (low * matrix[..., 0, :]).addcmul_(high, matrix[..., 1, :]).flatten(-2)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, vectors: Tensor, matrix: Tensor) -> Tensor:
        context.matrix = matrix
        return _times(matrix, vectors)

    @staticmethod
    def backward(context: Any, *given: Any) -> tuple[Tensor, None]:
        return _times(context.matrix.transpose(-2, -3), given[0]), None


_rotate: AnyFunction = _Rotate.apply
