"""A trial's mean step as in a long run: the usual step, and its share of the pauses between steps.

A pause is an evaluation, a checkpoint or the start of an epoch. Work that is done once counts for neither.
"""

from typing import NamedTuple

import numpy as np

from gputui.data.series import Floats, Indices, Mask
from gputui.protocol.trials import WARM_STEPS, LoaderReport, Pace

FIRST_TIMED = WARM_STEPS + 1
"""As an index. The step before it holds the wait for the trial's turn."""
_FEWEST_STEPS, _ENOUGH_STEPS = 4, 8
_BLOCKS, _LAST_BLOCKS = 10, 3
_STILL_SLOW = 1.1
_SETTLING_SHARE = 0.15
_SET_UP_SHARE = 0.1
"""Setting up is over once it takes less of the remaining time. A capture may come at any time later."""
_STEADY_FOR_SET_UP = 0.2
"""After a long set-up, there may well be more of it to come. So the steady stretch is so long beside it."""
_PRECISE, _LONGER_IF_ROUGH = 0.02, 2
_LONGEST_PAUSE_STEPS = 3
_PAUSES_WITH_SET_UPS = 2
"""If so many more have each had a set-up, as with a loader that is made anew, so will the rest."""
_FAR_LONGER, SHORTEST_PERIOD = 5, 20
_OVERDUE = 1.5
_USUAL_CHANGE_IN_A_QUEUE = 2


class TrialSteps(NamedTuple):
    """An entry for each step of a trial."""

    ms: Floats
    is_one_off: Mask
    """Whether a speed-up has been set up, checked or paused in it, or the model compiled."""
    has_pause: Mask
    weighing: range = range(0)
    """Those in which a trial has weighed its speed-ups. A real run does not lose that time."""


class SteadyTimes(NamedTuple):
    usual_ms: float
    error_ms: float
    timed: Indices
    """The steps that both are taken from."""
    pause_ms: float | None
    """For each step. None if no pause has been timed."""
    pause_steps: list[int]
    """Where each pause began, timed or not."""
    one_off_s: float
    """What its steps after the warm-up took beyond those times."""
    slow_steps: int
    """How long the job was clearly slower at first, or 0."""
    most_pause_ms: float | None
    """An upper bound for `pause_ms`, from the shortest pause, whatever other work it had."""


def times(steps: TrialSteps, first: int) -> SteadyTimes | None:
    """Of the steps from the index `first` on. None if they are too few."""
    pauses = _pauses(steps)
    is_usual = np.arange(len(steps.ms)) >= first
    for pause in pauses:
        is_usual[pause] = False
    usual = np.flatnonzero(is_usual & ~steps.is_one_off)
    if len(settled := usual[usual >= _end_of_the_set_up(steps, first)]) >= _FEWEST_STEPS:
        usual = settled
    elif len(usual) < _FEWEST_STEPS:  # As while a cache fills in a long epoch. They are all that is known.
        usual = np.flatnonzero(is_usual)
    if len(usual) < _FEWEST_STEPS:
        return None
    slow = _slow_start(steps.ms[usual])
    # Workers had time to get ahead while the trial waited, so the first steps may also be too quick.
    timed = usual[max(slow, int(_SETTLING_SHARE * len(usual))) :]
    usual_ms = float(steps.ms[timed].mean())
    extras_ms = [float((steps.ms[pause] - usual_ms).sum()) for pause in pauses]
    pause_ms = _pause_ms(
        steps, pauses, extras_ms, first=int(usual[slow]) if usual[slow] > usual[0] else first
    )
    early = np.setdiff1d(np.arange(FIRST_TIMED, len(steps.ms)), steps.weighing)
    early = early[steps.is_one_off[early] | ((early < timed[0]) & ~steps.has_pause[early])]
    shortest_ms = max(min(extras_ms, default=0), 0)
    pause_steps = [int(pause[0]) for pause in pauses]
    # A pause with a set-up in it would have come anyway.
    anyway_ms = shortest_ms * int(np.isin(pause_steps, early).sum())
    return SteadyTimes(
        usual_ms,
        float(steps.ms[timed].std(ddof=1) / np.sqrt(len(timed))),
        timed,
        pause_ms,
        pause_steps,
        one_off_s=max((float((steps.ms[early] - usual_ms).sum()) - anyway_ms) / 1000, 0),
        slow_steps=int(usual[slow]) if slow else 0,
        most_pause_ms=shortest_ms * len(pauses) / pause_steps[-1] if pauses else None,
    )


def is_enough(steps: TrialSteps, first: int, pace: Pace) -> bool:
    """Whether a trial that has made these steps may end."""
    steady = times(steps, first) if len(steps.ms) >= pace.steps else None
    if steady is None or steps.is_one_off[steady.timed].any():
        return False
    needed = pace.pauses + (_PAUSES_WITH_SET_UPS if steady.pause_ms is None else 0)
    lacks_pauses = pace.pauses and len(steady.pause_steps) < needed
    # They may have stopped coming, as those of a script that evaluates only early on.
    if lacks_pauses and len(steps.ms) < 2 * _OVERDUE * max(steady.pause_steps, default=pace.steps):
        return False
    steady_s = len(steady.timed) * steady.usual_ms / 1000
    is_rough = steady.error_ms > _PRECISE * steady.usual_ms or len(steady.timed) < _ENOUGH_STEPS
    needed_s = pace.steady_s * (_LONGER_IF_ROUGH if is_rough else 1)
    return steady_s >= max(needed_s, _STEADY_FOR_SET_UP * steady.one_off_s)


def _end_of_the_set_up(steps: TrialSteps, first: int) -> int:
    rest_ms = np.cumsum(steps.ms[::-1])[::-1]
    one_off_ms = np.cumsum((steps.ms * steps.is_one_off)[::-1])[::-1]
    dense = np.flatnonzero(steps.is_one_off & (one_off_ms > _SET_UP_SHARE * rest_ms))
    return max(first, int(dense[-1]) + 1) if len(dense) else first


def _slow_start(step_ms: Floats) -> int:
    """How many of the first steps are clearly slower than the last."""
    blocks = np.array_split(step_ms, min(_BLOCKS, len(step_ms)))
    last_ms = np.concatenate(blocks[-_LAST_BLOCKS:]).mean()
    slow = 0
    for block in blocks[:-_LAST_BLOCKS]:
        if block.mean() <= _STILL_SLOW * last_ms:
            break
        slow += len(block)
    return slow


def _pauses(steps: TrialSteps) -> list[Indices]:
    """The steps of each. One that the probe has not seen shows as a far longer step, at equal intervals."""
    marked = np.flatnonzero(steps.has_pause)
    if len(plain_ms := steps.ms[FIRST_TIMED:][~steps.is_one_off[FIRST_TIMED:]]):
        is_long = steps.ms > _FAR_LONGER * np.percentile(plain_ms, 90)
        long = np.flatnonzero(is_long & ~steps.is_one_off & ~steps.has_pause)
        long = long[long >= FIRST_TIMED]
        if len(long) > 1 and (period := np.median(np.diff(long))) >= SHORTEST_PERIOD:
            marked = np.union1d(marked, long[np.isin(long - period, long) | np.isin(long + period, long)])
    groups = np.split(marked, np.flatnonzero(np.diff(marked) > 1) + 1)
    return [group for group in groups if 0 < len(group) <= _LONGEST_PAUSE_STEPS and group[0] > 1]


def _pause_ms(steps: TrialSteps, pauses: list[Indices], extras_ms: list[float], first: int) -> float | None:
    """Each pause is spread over the steps since the one before."""
    if not pauses:
        return None
    starts = np.array([pause[0] for pause in pauses])
    gaps = np.diff(starts, prepend=0)
    if len(steps.ms) - starts[-1] > _OVERDUE * gaps.max() + _LONGEST_PAUSE_STEPS:
        return 0.0
    timed = [
        number
        for number, pause in enumerate(pauses)
        if pause[0] >= first and not steps.is_one_off[pause].any()
    ]
    if len(timed) > 1 and timed[0] == 0:  # The first has costs that come only once.
        del timed[0]
    if not timed:
        return None
    extra_ms = sum(extras_ms[number] for number in timed)
    return max(extra_ms / int(gaps[timed].sum()), 0)


def share_made_in_time(loader: LoaderReport, timed: Indices) -> float:
    """The share of the timed steps' batches that the workers made meanwhile. The rest was a head start."""
    ready = [count for steps, count in loader.ready if timed[0] <= steps <= timed[-1]]
    used_up = ready[0] - ready[-1] if ready else 0
    return max(1 - used_up / len(ready), 0.25) if used_up > _USUAL_CHANGE_IN_A_QUEUE else 1
