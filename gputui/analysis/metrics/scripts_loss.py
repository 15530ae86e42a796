"""Holding the loss that the probe saw against the one that the script logs or prints.

A script may report one batch's loss, a mean since its last line or its epoch's start, a moving average or a
sum. All but the sum are weighted means of the latest losses, so they lie among the means of the last k, for
some k.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gputui.analysis.metrics import evaluations, logged
from gputui.data.run import RunData
from gputui.data.series import Floats, Series
from gputui.protocol.metric_names import is_plain_loss

_LEAST_POINTS, _MOST_POINTS = 3, 20
_LASTING_SHARE = 0.9
_TOLERANCE = 0.05
_SAME_RATIO = 0.02
_NOISE_STEPS = 20
_GROWTH_TO_LOOK_AGAIN = 1.2


class OwnLoss(NamedTuple):
    name: str
    series: Series


class _Look(NamedTuple):
    has_ended: bool
    steps: int
    points: int
    disagrees: bool


_looks: WeakKeyDictionary[RunData, _Look] = WeakKeyDictionary()


def that_disagrees(run: RunData, seen: list[Series]) -> OwnLoss | None:
    """The script's own training loss, if none that it reports agrees with a curve that was `seen`."""
    if (
        run.traits.has_worker
        or run.from_log is not False
        or run.lead.facts.gives_its_loss
        or not len(seen[0])
    ):
        return None
    curves = logged.curves(run).items()
    own = [
        OwnLoss(name, one) for name, one in curves if is_plain_loss(name, "train") and _covers(one, seen[0])
    ]
    if not own:
        return None
    longest = max(own, key=lambda one: len(one.series))
    look, now = _looks.get(run), _Look(run.ended, len(seen[0]), len(longest.series), disagrees=False)
    if look is None or _is_stale(look, now):
        disagrees = all(_disagrees(one.series, curve) for one in own for curve in seen)
        look = _looks[run] = now._replace(disagrees=disagrees)
    return longest if look.disagrees else None


def _covers(own: Series, seen: Series) -> bool:
    """Whether it could stand for the run. A script may report a loss in only one of its phases."""
    (first, last), (start, end) = own.span, seen.span
    return len(own) >= _LEAST_POINTS and last - first >= max((end - start) / 2, _LEAST_POINTS - 1)


def _is_stale(look: _Look, now: _Look) -> bool:
    """A live run is looked at ever more rarely, as that reads all its losses."""
    if now.has_ended:
        return look[:-1] != now[:-1]
    return now.points > _GROWTH_TO_LOOK_AGAIN * look.points


class _Point(NamedTuple):
    """One of the script's values, beside the losses that were seen."""

    value: float
    so_far: Floats
    """Those up to its step."""
    nearby: Floats
    """That of its step, and those before and after. A line may be printed early, and a bar may lag."""
    since_the_last: Floats


def _disagrees(own: Series, seen: Series) -> bool:
    points = _points(own, seen)
    if len(points) < _LEAST_POINTS:
        return False
    rounding = evaluations.rounding(np.array([point.value for point in points]))
    readings = [
        np.array([point.so_far[-1] for point in points]),
        np.array([point.nearby[0] for point in points]),
        np.array([point.nearby[-1] for point in points]),
        np.array([point.since_the_last.mean() for point in points]),
        np.array([point.since_the_last.sum() for point in points]),
    ]
    values = np.array([point.value for point in points])
    if any(_is_lasting(np.abs(values - one) <= _TOLERANCE * np.abs(one) + rounding) for one in readings):
        return False
    if any(_is_a_multiple(values, one, rounding) for one in readings):
        return True
    later = points[-max(len(points) // 2, _LEAST_POINTS) :]
    sides = np.array([_side_of(point, rounding) for point in later])
    return _is_lasting(sides > 0) or _is_lasting(sides < 0)


def _points(own: Series, seen: Series) -> list[_Point]:
    steps, losses, own_steps = seen.x, seen.y, np.floor(own.x)
    counts = np.searchsorted(steps, own_steps, side="right")
    usable = np.flatnonzero(np.isfinite(own.y) & (counts > 0) & (own_steps <= steps[-1]))
    if not len(usable) or not np.isfinite(losses).all():
        return []
    points = []
    for index in np.unique(usable[np.linspace(0, len(usable) - 1, _MOST_POINTS).astype(int)]):
        count, count_before = counts[index], counts[index - 1] if index else 0
        nearby, since = losses[max(count - 2, 0) : count + 1], losses[min(count_before, count - 1) : count]
        points.append(_Point(float(own.y[index]), losses[:count], nearby, since))
    return points


def _is_lasting(holds: "np.ndarray[tuple[int, ...], np.dtype[np.bool_]]") -> bool:
    return bool(holds.mean() >= _LASTING_SHARE)


def _is_a_multiple(values: Floats, seen: Floats, rounding: float) -> bool:
    """Whether the script's values are the seen ones times one factor, as when it scales its loss."""
    is_exact = (np.abs(values) * _SAME_RATIO > rounding) & (seen != 0)
    if is_exact.sum() < _LEAST_POINTS:
        return False
    ratios = values[is_exact] / seen[is_exact]
    factor = np.median(ratios)
    return abs(factor - 1) > _TOLERANCE and _is_lasting(np.abs(ratios / factor - 1) <= _SAME_RATIO)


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
