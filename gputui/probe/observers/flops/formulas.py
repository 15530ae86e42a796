"""The FLOPs of products, convolutions and attention, from their shapes. A multiply-add is two."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Shape = Sequence[Any]
"""Sizes. In a compiled graph with dynamic shapes some are sympy expressions."""


class Uncountable(Exception):
    """A step holds work whose FLOPs cannot be known. The message names it."""


class Flops(NamedTuple):
    """The two parts grow differently when the sequences get longer."""

    layers: Any = 0
    attention: Any = 0

    @property
    def total(self) -> Any:
        return self.layers + self.attention

    def plus(self, other: Flops) -> Flops:
        return Flops(self.layers + other.layers, self.attention + other.attention)

    def times(self, factor: float) -> Flops:
        return Flops(self.layers * factor, self.attention * factor)


def product(result: Shape, inner: Any, *, batched: bool = False) -> Flops:
    """`inner` is the size that is summed over. A product of two batches of matrices is taken as attention."""
    flops = 2 * math.prod(result) * inner
    return Flops(attention=flops) if batched else Flops(layers=flops)


def convolution(result: Shape, weight: Shape) -> Flops:
    """The FLOPs of a convolution. For a transposed one, give its input as `result`."""
    return product(result, math.prod(weight[1:]))


def attention(query: Shape, keys: Any, value_width: Any) -> Flops:
    """Each query meets all the `keys`, as in the usual formula: a causal mask saves nothing."""
    return Flops(attention=2 * math.prod(query[:-1]) * keys * (query[-1] + value_width))
