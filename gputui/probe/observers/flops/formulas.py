"""The FLOPs of products, convolutions and attention, from their shapes. A multiply-add is two."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
"""In a compiled graph with dynamic shapes, some of the sizes are sympy expressions."""


class Uncountable(Exception):
    """A step holds work whose FLOPs cannot be known. The message names it."""


class Lookup(NamedTuple):
    """Ids that were looked up in an embedding."""

    table: int
    """The id of its weight."""
    entries: int
    width: int
    shape: Shape


class Flops(NamedTuple):
    """`linear` grows with the length of a sequence, and `attention` with its square."""

    linear: float = 0
    attention: float = 0

    @property
    def total(self) -> float:
        return self.linear + self.attention

    def plus(self, other: Flops) -> Flops:
        return Flops(self.linear + other.linear, self.attention + other.attention)

    def minus(self, other: Flops) -> Flops:
        return self.plus(other.times(-1))

    def times(self, factor: float) -> Flops:
        return Flops(self.linear * factor, self.attention * factor)


def product(result: Sequence[int], inner: int, *, batched: bool = False) -> Flops:
    """`inner` is the size that is summed over. A product of two batches of matrices is taken as attention."""
    flops = 2 * math.prod(result) * inner
    return Flops(attention=flops) if batched else Flops(linear=flops)


def convolution(result: Shape, weight: Shape) -> Flops:
    """For a transposed convolution, give its input as `result`."""
    return product(result, math.prod(weight[1:]))


def attention(query: Shape, keys: int, value_width: int) -> Flops:
    """Each query meets all the `keys`, as in the usual formula: a causal mask saves nothing."""
    return Flops(attention=2 * math.prod(query[:-1]) * keys * (query[-1] + value_width))
