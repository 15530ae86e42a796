"""FLOPs as a weighted sum of terms that are made from the shapes of the inputs.

The weights are never worked out. If a pass's terms are a mix of those of passes that were read, its FLOPs
are the same mix of theirs. If they are not, the fit knows nothing of it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement
from operator import mul

from gputui.probe.observers.flops.plans import Shapes

_ROUNDING = 1e-8
_MOST_INPUTS = 8

Vector = list[float]


def terms_of(shapes: Shapes) -> Vector:
    """Work may be for each step, sample, pair of samples, value, or pair of values within a sample."""
    rows = (shapes[0][0] if shapes else 1) or 1
    sizes = [math.prod(shape) for shape in shapes[:_MOST_INPUTS]]
    pairs = [one * other / rows for one, other in combinations_with_replacement(sizes, 2)]
    return [1, rows, rows**2, *sizes, *pairs]


class FlopsFit:
    def __init__(self) -> None:
        self._units: Vector = []
        """The first terms. All are divided by them, so that the large ones do not drown the small."""
        self._basis: list[tuple[Vector, Vector]] = []
        """Directions of length 1, at right angles to each other, each with the figures that go with it."""

    def at(self, terms: Vector) -> Vector | None:
        if len(terms) != len(self._units):
            return None
        rest, figures = self._split(terms)
        return None if rest else figures

    def add(self, terms: Vector, figures: Sequence[float]) -> None:
        self._units = self._units or [term or 1 for term in terms]
        if len(terms) != len(self._units):
            return
        rest, explained = self._split(terms)
        if rest:
            length = math.hypot(*rest)
            unexplained = [(one - part) / length for one, part in zip(figures, explained)]
            self._basis.append(([one / length for one in rest], unexplained))

    def _split(self, terms: Vector) -> tuple[Vector | None, Vector]:
        """The part of the terms that is no mix of the known ones, if any, and the figures of the other."""
        rest = [term / unit for term, unit in zip(terms, self._units)]
        whole, figures = math.hypot(*rest), [0.0, 0.0]
        for direction, known in self._basis:
            share = sum(map(mul, rest, direction))
            rest = [one - share * other for one, other in zip(rest, direction)]
            figures = [one + share * other for one, other in zip(figures, known)]
        return rest if math.hypot(*rest) > _ROUNDING * whole else None, figures
