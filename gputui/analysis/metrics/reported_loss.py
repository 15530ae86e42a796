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
_GROWTH_TO_LOOK_AGAIN = 1.2


class _Look(NamedTuple):
    has_ended: bool
    steps: int
    points: int
    scaled: Series
    """The seen curve times the factor of the difference, as far as it has been asked for."""
    difference: Difference | None = None


_looks: WeakKeyDictionary[RunData, _Look] = WeakKeyDictionary()


def that_disagrees(run: RunData, seen: list[Series]) -> Series | None:
    """The script's own training loss, if none that it reports agrees with a curve that was `seen`."""
    if (
        run.traits.has_worker
        or run.from_log is not False
        or run.lead.facts.gives_its_loss
        or not len(seen[0])
    ):
        return None
    curves = logged.curves(run).items()
    own = [one for name, one in curves if is_plain_loss(name, "train") and _covers(one, seen[0])]
    if not own:
        return None
    longest = max(own, key=len)
    look, now = _looks.get(run), _Look(run.ended, len(seen[0]), len(longest), Series())
    if look is None or _is_stale(look, now):
        if all(difference(one, curve) for one in own for curve in seen):
            now = now._replace(difference=difference(longest, seen[-1]))
        look = _looks[run] = now
    if look.difference is None:
        return None
    if look.difference.factor is None:
        can_stand_in = _reaches_the_end(longest, seen[0]) and not _may_be_validation(run, longest)
        return longest if can_stand_in else None
    if len(longest) >= len(seen[-1]):
        return longest
    steps, losses = seen[-1].between(look.scaled.span[1] if len(look.scaled) else -1, seen[-1].span[1])
    look.scaled.extend(steps.tolist(), (losses * look.difference.factor).tolist())
    return look.scaled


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
    if StepSeries.VAL_LOSS in curves or any("train" in name and one is own for name, one in curves.items()):
        return False
    next_steps = np.floor(own.x[:_LINES_TO_JUDGE_BY][:-1]) + 1
    return bool(run.lead.series[StepSeries.EVALUATION_MS].lookup(next_steps)[0].all())


def _is_stale(look: _Look, now: _Look) -> bool:
    """A live run is looked at ever more rarely, as that reads all its losses."""
    if now.has_ended:
        return (look.has_ended, look.steps, look.points) != (True, now.steps, now.points)
    return now.points > _GROWTH_TO_LOOK_AGAIN * look.points
