"""Predicts the FLOPs of a pass from the size of its inputs, and says when that needs checking.

There is one rule: work grows with the main input, and attention with its square. It is checked against
measurements along each axis that varies. Work that breaks it is uncountable.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gputui.probe.observers.flops.formulas import Flops, Shape, Uncountable

_TOLERANCE = 0.04
"""How far a prediction may be off, as a share of the whole pass."""
_EXACT = 0.001
_MEASUREMENTS_IF_INEXACT = 5
"""A rule that is only close may be so by chance."""
_NEGLIGIBLE = 0.02
"""Work that is a smaller share of its pass is not worth a step to check."""
_MOST_EXTRAPOLATION = 8
"""Even an exact rule is checked at a length so many times beyond those that were measured."""
_FEW_SHORT_BATCHES = 3
_MOST_SHORT_BATCHES = 0.15

Axis = tuple[int, int]
"""The place of an input, and one of its dimensions."""


class InputSize(NamedTuple):
    shapes: tuple[Shape, ...] = ()
    values: float = 1
    """The tokens, or else the elements of the main input."""
    pairs: float = 1
    """The pairs of values within each sample."""

    def axes(self) -> dict[Axis, int]:
        return {(place, dim): n for place, shape in enumerate(self.shapes) for dim, n in enumerate(shape)}


class _Measurement(NamedTuple):
    size: InputSize
    flops: Flops
    whole_pass: float


class CostModel:
    """The FLOPs of one piece of work that recurs, at any size."""

    def __init__(self) -> None:
        self.measurements: list[_Measurement] = []
        self._rate = Flops()
        """For each value, and for each pair."""
        self._error = 0.0
        self._trusted: dict[Axis, tuple[float, float]] = {}
        self._is_negligible = False
        self._passes = 0
        self._short_batches = 0
        self._was_short = False

    def add(self, size: InputSize, flops: Flops, rest_of_pass: float) -> None:
        self.measurements.append(_Measurement(size, flops, flops.total + rest_of_pass or 1))
        measured = self.measurements
        self._rate = Flops(
            sum(seen.flops.linear / seen.size.values for seen in measured) / len(measured),
            sum(seen.flops.attention / seen.size.pairs for seen in measured) / len(measured),
        )
        errors = [abs(self._scale(seen.size) - seen.flops.total) / seen.whole_pass for seen in measured]
        self._error = max(errors)
        self._is_negligible = all(seen.flops.total < _NEGLIGIBLE * seen.whole_pass for seen in measured)
        self._trusted = self._trusted_ranges()

    @property
    def is_exact(self) -> bool:
        return self._error <= _EXACT

    @property
    def has_work(self) -> bool:
        return self._rate.total > 0

    def predict(self, size: InputSize) -> float:
        if self._error > _TOLERANCE:
            raise Uncountable("work that does not follow the size of the input")
        return self._scale(size)

    def needs_check(self, size: InputSize) -> bool:
        """Whether the measurements say too little about this size. Ask once for each pass."""
        if self._is_negligible:
            return False
        if not self.measurements or not (self.is_exact or len(self.measurements) >= _MEASUREMENTS_IF_INEXACT):
            return True
        if self._is_out_of_range(size):
            return True
        is_short = any(length < self._trusted[axis][0] for axis, length in size.axes().items())
        return self._are_short_batches_common(is_short)

    def covers(self, size: InputSize) -> bool:
        """Whether a prediction at this size can be trusted, where no check is to be had."""
        return self._is_negligible if self._is_out_of_range(size) else bool(self.measurements)

    def _is_out_of_range(self, size: InputSize) -> bool:
        """A batch that only has fewer rows is not."""
        for axis, length in size.axes().items():
            low, high = self._trusted.get(axis, (0, -1))
            if length > high or (length < low and axis[1] > 0):
                return True
        return False

    def _are_short_batches_common(self, is_short: bool) -> bool:
        """The one at the end of an epoch weighs too little to be worth a step."""
        was_short, self._was_short = self._was_short, is_short
        self._passes += 1
        self._short_batches += is_short
        are_many = self._short_batches > max(_FEW_SHORT_BATCHES, _MOST_SHORT_BATCHES * self._passes)
        return is_short and (was_short or are_many)

    def _scale(self, size: InputSize) -> float:
        return self._rate.linear * size.values + self._rate.attention * size.pairs

    def _trusted_ranges(self) -> dict[Axis, tuple[float, float]]:
        """The lengths that were measured, and as far beyond as the error's trend stays within tolerance."""
        lengths: dict[Axis, list[int]] = {}
        for measurement in self.measurements:
            for axis, length in measurement.size.axes().items():
                lengths.setdefault(axis, []).append(length)
        spans_beyond = max(_TOLERANCE / max(2 * self._error, 1e-9), 1)
        ranges = {}
        for axis, seen in lengths.items():
            span = math.log(max(*seen, 1) / max(min(seen), 1))
            factor = math.exp(min(span * spans_beyond, math.log(_MOST_EXTRAPOLATION)))
            ranges[axis] = min(seen) / factor, max(seen) * factor
        return ranges
