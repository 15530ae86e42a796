"""The FLOPs of a pass whose graph is not read, from the passes of its kind that were, and when to read one.

Most work grows with the main input, and attention with its square. That is checked, not assumed. Where it
fails, a pass gets the figure that was read at the same shapes, or one from a fit that has been checked too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gputui.probe.observers.flops.fit import FlopsFit, terms_of
from gputui.probe.observers.flops.formulas import Uncountable
from gputui.probe.observers.flops.plans import PassCount, Shapes, Size

TOLERANCE = 0.04
_EXACT = 1e-6
_CHECKS_IF_EXACT, _CHECKS_IF_CLOSE = 1, 4
_REACH_IF_EXACT = 4
"""An exact rule is trusted for axes up to so many times longer or shorter than those that were read."""
_FIRST_CHECK_AT, _FIRST_CHECK_IF_IT_SELECTS_AT, _CHECKS_THIN_OUT_BY = 2_000, 8, 4
_MOST_REMEMBERED = 4_096
_FEW_SHORT_BATCHES, _MOST_SHORT_BATCHES = 3, 0.15


class Estimate(NamedTuple):
    forward: float
    backward: float


class Scaling:
    """The readings of one kind of pass."""

    def __init__(self, first: PassCount, step: int) -> None:
        self.latest = first
        self.follows_the_input = True
        """Whether all the readings are close to the first, once scaled by the size of the main input."""
        self._first, self._unsettled = first, [first]
        self._read: dict[Shapes, Estimate] = {}
        self._ratios: list[float] = []
        """Each reading's FLOPs, over those that scaling the first one gives."""
        self._fit = FlopsFit()
        self._fit_errors: list[float] = []
        self._depends_on_data = self._was_short = False
        self._passes = self._short_batches = 0
        self._sure: set[Shapes] = set()
        self._check_at = _FIRST_CHECK_IF_IT_SELECTS_AT if first.selects else _FIRST_CHECK_AT
        self.is_check_due(step)

    def add(self, reading: PassCount) -> None:
        """It is compared with the others only later, as a nested pass may yet add to it."""
        self._settle()
        self.latest = reading
        self._unsettled.append(reading)

    def is_check_due(self, step: int) -> bool:
        """Work may change while the shapes do not, so a graph is read now and then, ever more rarely."""
        is_due = step >= self._check_at
        while self._check_at <= step:
            self._check_at *= _CHECKS_THIN_OUT_BY
        return is_due

    def wants_reading(self, shapes: Shapes) -> bool:
        """Whether the readings so far say too little about a pass with inputs of these shapes."""
        self._settle()
        was_short, self._was_short = self._was_short, False
        self._passes += 1
        if shapes in self._sure:
            return False
        if self._is_sure(shapes):
            if len(self._sure) < _MOST_REMEMBERED:
                self._sure.add(shapes)
            return False
        # The one short batch at an epoch's end weighs too little to be worth a step.
        self._was_short = self.follows_the_input and any(_has_fewer_rows(shapes, one) for one in self._read)
        self._short_batches += self._was_short
        is_rare = self._short_batches <= max(_FEW_SHORT_BATCHES, _MOST_SHORT_BATCHES * self._passes)
        return was_short or not (self._was_short and is_rare)

    def estimate(self, size: Size, shapes: Shapes) -> Estimate | None:
        """Estimates the work for these shapes.

        None if it is not known for these shapes. Raises Uncountable if it is known for none.
        """
        self._settle()
        if self.follows_the_input:
            forward, backward = scaled(self._first, size)
            ratio = sum(self._ratios) / len(self._ratios)
            return Estimate(forward * ratio, backward * ratio)
        if self._depends_on_data:
            raise Uncountable("work that differs between inputs of the same shape")
        if shapes in self._read:
            return self._read[shapes]
        if max(self._fit_errors, default=0) > TOLERANCE:
            raise Uncountable("work that does not follow from the shapes of the inputs")
        found = self._fit.at(terms_of(shapes)) if _is_checked(self._fit_errors) else None
        return Estimate(*found) if found and min(found) >= 0 else None

    def _is_sure(self, shapes: Shapes) -> bool:
        if self.follows_the_input:
            errors = [abs(ratio - 1) for ratio in self._ratios[1:]]
            if not _is_checked(errors) and max(errors, default=0) > _EXACT:
                return False
        elif shapes in self._read:
            return True
        else:
            errors = self._fit_errors
            if not (_is_checked(errors) and self._fit.at(terms_of(shapes))):
                return False
        return self._is_within_reach(shapes, is_exact=max(errors, default=0) <= _EXACT)

    def _is_within_reach(self, shapes: Shapes, *, is_exact: bool) -> bool:
        """Whether each axis is near the lengths that were read. One that never varied must be the same."""
        axes = _axes(shapes)
        known = [one for one in map(_axes, self._read) if len(one) == len(axes)]
        for place, length in enumerate(axes if known else ()):
            low, high = min(one[place] for one in known), max(one[place] for one in known)
            reach = _REACH_IF_EXACT if is_exact and high > low else min(high / max(low, 1), 2)
            if not (low <= length * reach and length <= high * reach):
                return False
        return bool(known)

    def _settle(self) -> None:
        while self._unsettled:
            self._sure = set()
            self._compare(self._unsettled.pop())

    def _compare(self, reading: PassCount) -> None:
        found = scaled(reading, reading.size)
        total, expected = sum(found), sum(scaled(self._first, reading.size))
        self._ratios.append(total / expected if expected else 1 + total)
        mean = sum(self._ratios) / len(self._ratios)
        self.follows_the_input &= all(differ(ratio, mean) <= TOLERANCE for ratio in self._ratios)
        if earlier := self._read.get(reading.shapes):
            self._depends_on_data |= differ(sum(earlier), total) > TOLERANCE
        elif fitted := self._fit.at(terms_of(reading.shapes)):
            self._fit_errors.append(differ(sum(fitted), total))
        else:
            self._fit.add(terms_of(reading.shapes), found)
        self._read.setdefault(reading.shapes, found)


def scaled(reading: PassCount, size: Size) -> Estimate:
    return Estimate(size.scale(reading.forward, reading.size), size.scale(reading.backward, reading.size))


def differ(one: float, other: float) -> float:
    """By how much, as a share of the larger."""
    return abs(one - other) / (max(one, other) or 1)


def _is_checked(errors: Sequence[float]) -> bool:
    """A rule that is only close may be so by chance, and needs more checks."""
    return len(errors) >= (_CHECKS_IF_EXACT if max(errors, default=0) <= _EXACT else _CHECKS_IF_CLOSE)


def _axes(shapes: Shapes) -> list[int]:
    return [length for shape in shapes for length in shape]


def _has_fewer_rows(shapes: Shapes, than: Shapes) -> bool:
    rows, full = _axes(shapes)[:1], _axes(than)[:1]
    return len(shapes) == len(than) and rows < full and all(a[1:] == b[1:] for a, b in zip(shapes, than))
