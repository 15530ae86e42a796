"""Showing the loss that a script logs or prints, where that differs from the one that the probe saw.

If its figures are the seen ones times one factor, the seen curve is scaled to them, so that no step goes
unchecked between its lines or after its last.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gputui.analysis.metrics import logged
from gputui.analysis.metrics.loss_difference import LEAST_POINTS, Difference, difference
from gputui.data.run import RunData
from gputui.data.series import Series
from gputui.protocol.metric_names import is_plain_loss
from gputui.protocol.series import StepSeries

_LINES_TO_JUDGE_BY = 20
_LINES_OVERDUE, _UNREPORTED_SHARE = 1.5, 0.1
_GROWTH_TO_COMPARE_AGAIN = 1.2


class _LastComparison(NamedTuple):
    has_ended: bool
    steps: int
    points: int
    scaled: Series
    """The seen curve times the factor of the difference, as far as it has been asked for."""
    difference: Difference | None = None


_last_comparisons: WeakKeyDictionary[RunData, _LastComparison] = WeakKeyDictionary()


def disagreeing_curve(run: RunData, seen: list[Series]) -> Series | None:
    """The script's own training loss, if none that it reports agrees with a curve that was `seen`."""
    if (
        run.traits.has_worker
        or run.from_log is not False
        or run.lead.facts.gives_its_loss
        or not len(seen[0])
    ):
        return None
    curves = logged.curves(run).items()
    own = [series for name, series in curves if is_plain_loss(name, "train") and _covers(series, seen[0])]
    if not own:
        return None
    longest = max(own, key=len)
    previous = _last_comparisons.get(run)
    now = _LastComparison(run.ended, len(seen[0]), len(longest), Series())
    if previous is None or _is_stale(previous, now):
        if all(difference(series, curve) for series in own for curve in seen):
            now = now._replace(difference=difference(longest, seen[-1]))
        previous = _last_comparisons[run] = now
    if previous.difference is None:
        return None
    if previous.difference.factor is None:
        can_stand_in = _reaches_the_end(longest, seen[0]) and not _may_be_validation(run, longest)
        return longest if can_stand_in else None
    if len(longest) >= len(seen[-1]):
        return longest
    steps, losses = seen[-1].between(
        previous.scaled.span[1] if len(previous.scaled) else -1, seen[-1].span[1]
    )
    previous.scaled.extend(steps.tolist(), (losses * previous.difference.factor).tolist())
    return previous.scaled


def _covers(own: Series, seen: Series) -> bool:
    """Whether it could stand for the run. A script may report a loss in only one of its phases."""
    (first, last), (start, end) = own.span, seen.span
    return len(own) >= LEAST_POINTS and last - first >= max((end - start) / 2, LEAST_POINTS - 1)


def _reaches_the_end(own: Series, seen: Series) -> bool:
    """Whether the steps after its last value are no more than its pace accounts for."""
    (first, last), end = own.span, seen.span[1]
    return end - last <= max(_LINES_OVERDUE * (last - first) / (len(own) - 1), _UNREPORTED_SHARE * end)


def _may_be_validation(run: RunData, own: Series) -> bool:
    """A script that reports one loss, and only just after it has evaluated, may mean that evaluation's."""
    curves = logged.curves(run)
    if StepSeries.VAL_LOSS in curves or any(
        "train" in name and series is own for name, series in curves.items()
    ):
        return False
    next_steps = np.floor(own.x[:_LINES_TO_JUDGE_BY][:-1]) + 1
    return bool(run.lead.series[StepSeries.EVALUATION_MS].lookup(next_steps)[0].all())


def _is_stale(previous: _LastComparison, now: _LastComparison) -> bool:
    """A live run is looked at ever more rarely, as that reads all its losses."""
    if now.has_ended:
        return (previous.has_ended, previous.steps, previous.points) != (True, now.steps, now.points)
    return now.points > _GROWTH_TO_COMPARE_AGAIN * previous.points
