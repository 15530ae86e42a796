"""Whether two loss curves agree: one of every step, and one that a script reports now and then.

A script may report one batch's loss, a mean since its last line or its epoch's start, a moving average or a
sum. All but the sum are weighted means of the latest losses, so they lie among the means of the last k, for
some k.
"""

from typing import NamedTuple

import numpy as np

from gputui.analysis.metrics import evaluations
from gputui.data.series import Floats, Series

LEAST_POINTS = 3
_MAX_POINTS = 20
_LASTING_SHARE = 0.9
_TOLERANCE = 0.05
_SAME_RATIO = 0.02
_NOISE_STEPS = 20
_STEPS_OF_AN_EPOCH = 5


class Difference(NamedTuple):
    factor: float | None
    """The script's values over the seen ones, if that is constant."""


class _Point(NamedTuple):
    """One of the script's values, beside the losses that were seen."""

    value: float
    so_far: Floats
    """Those up to its step."""
    nearby: Floats
    """That of its step, and those before and after. A line may be printed early, and a bar may lag."""
    since_the_last: Floats
    growth: float
    """By how much it exceeds the script's value before."""


def difference(own: Series, seen: Series) -> Difference | None:
    """None if they agree."""
    points = _points(own, seen)
    if len(points) < LEAST_POINTS:
        return None
    values = np.array([point.value for point in points])
    rounding = evaluations.rounding(values)
    sums = np.array([point.since_the_last.sum() for point in points])
    readings = [
        np.array([point.so_far[-1] for point in points]),
        np.array([point.nearby[0] for point in points]),
        np.array([point.nearby[-1] for point in points]),
        np.array([point.since_the_last.mean() for point in points]),
    ]
    if any(
        _is_lasting(abs(values - reading) <= _TOLERANCE * abs(reading) + rounding)
        for reading in (*readings, sums)
    ):
        return None
    if _is_a_total(points, sums, rounding):
        return None
    for reading in sorted(readings, key=lambda reading: _misfit(values, reading)):
        if (factor := _factor(values, reading, rounding)) and abs(factor - 1) > _TOLERANCE:
            return Difference(factor)
    later = points[-max(len(points) // 2, LEAST_POINTS) :]
    sides = np.array([_side_of(point, rounding) for point in later])
    return Difference(None) if _is_lasting(sides > 0) or _is_lasting(sides < 0) else None


def _is_a_total(points: list[_Point], sums: Floats, rounding: float) -> bool:
    """Whether the script adds up the seen losses: over its samples, or in a sum that goes on growing."""
    values, growths = np.array([(point.value, point.growth) for point in points]).T
    batch_size = _factor(values, sums, rounding) or 0
    if batch_size > 1 + _TOLERANCE and all(
        len(point.since_the_last) >= _STEPS_OF_AN_EPOCH for point in points
    ):
        return True
    grows = growths > 0  # It may start again with each epoch.
    return bool(grows.mean() >= 0.5 and _factor(growths[grows], sums[grows], 2 * rounding))


def _points(own: Series, seen: Series) -> list[_Point]:
    steps, losses, own_steps = seen.x, seen.y, np.floor(own.x)
    counts = np.searchsorted(steps, own_steps, side="right")
    usable = np.flatnonzero(np.isfinite(own.y) & (counts > 0) & (own_steps <= steps[-1]))
    if not len(usable) or not np.isfinite(losses).all():
        return []
    points = []
    for index in np.unique(usable[np.linspace(0, len(usable) - 1, _MAX_POINTS).astype(int)]):
        count, count_before = counts[index], counts[index - 1] if index else 0
        nearby, since = losses[max(count - 2, 0) : count + 1], losses[min(count_before, count - 1) : count]
        growth = own.y[index] - own.y[index - 1] if index else own.y[0]
        points.append(_Point(float(own.y[index]), losses[:count], nearby, since, float(growth)))
    return points


def _is_lasting(holds: "np.ndarray[tuple[int, ...], np.dtype[np.bool_]]") -> bool:
    return bool(holds.mean() >= _LASTING_SHARE)


def _factor(values: Floats, seen: Floats, rounding: float) -> float | None:
    """If the script's values are the seen ones times one number, as when it scales its loss."""
    is_exact = (np.abs(values) * _SAME_RATIO > rounding) & (seen != 0)
    if is_exact.sum() < LEAST_POINTS:
        return None
    ratios = values[is_exact] / seen[is_exact]
    factor = float(np.median(ratios))
    return factor if factor and _is_lasting(np.abs(ratios / factor - 1) <= _SAME_RATIO) else None


def _misfit(values: Floats, seen: Floats) -> float:
    """How far the ratio of the two is from a constant."""
    ratios = values[seen != 0] / seen[seen != 0]
    return float(np.median(abs(ratios - np.median(ratios)))) if len(ratios) else np.inf


def _side_of(point: _Point, rounding: float) -> int:
    """1 if it lies above every mean of the latest losses, -1 if below them all, and else 0."""
    means = np.cumsum(point.so_far[::-1]) / np.arange(1, len(point.so_far) + 1)
    low, high = min(means.min(), point.nearby.min()), max(means.max(), point.nearby.max())
    # It may be of one batch among those that a step accumulates, or of one rank.
    noise = np.median(np.abs(np.diff(point.so_far[-_NOISE_STEPS:]))) if len(point.so_far) > 1 else 0
    slack = rounding + noise
    if point.value > high + _TOLERANCE * abs(high) + slack:
        return 1
    return -1 if point.value < low - _TOLERANCE * abs(low) - slack else 0
