"""A trial's mean step time, as it would be in a long run."""

from typing import NamedTuple

import numpy as np

from gputui.data.series import Floats, Mask
from gputui.protocol.trials import WARM_STEPS, LoaderReport, Pace, TrialReport

_FIRST_TIMED = WARM_STEPS + 1
"""As an index. The step before it holds the wait for the trial's turn."""
_MIN_STEPS = 4
_SHORTEST_TAIL = 30
_SETTLING_SHARE = 0.2
_USUAL_CHANGE_IN_A_QUEUE = 2


class SteadyTimes(NamedTuple):
    step_ms: float
    one_off_s: float
    has_whole_epochs: bool


def times(
    step_ms: Floats, report: TrialReport, pace: Pace, is_one_off: Mask | None = None
) -> SteadyTimes | None:
    """A trial's step times after its warm-up. None if it has too few steps.

    `is_one_off` marks the steps with work that a speed-up does once, and those from before it began.
    """
    if len(step_ms) < _FIRST_TIMED + _MIN_STEPS:
        return None
    step_ms, measured_ms = step_ms.copy(), step_ms
    # Where nearly all are marked, as while a cache fills in a long epoch, they are all that is known.
    if is_one_off is None or (~is_one_off[_FIRST_TIMED:]).sum() < _MIN_STEPS:
        is_one_off = np.zeros(len(step_ms), bool)
    later_ms, is_marked = step_ms[_FIRST_TIMED:], is_one_off[_FIRST_TIMED:]
    compiling = [step - 1 for step in report.compiling_steps if _FIRST_TIMED < step <= len(step_ms)]
    step_ms[compiling] = np.median(later_ms[~is_marked])
    later_ms[is_marked] = later_ms[~is_marked].mean()
    left_out_s = float((measured_ms - step_ms).sum()) / 1000
    loader = max(report.loaders, key=lambda candidate: sum(map(len, candidate.epochs)), default=None)
    # Every trial makes `pace.steps`, so all of them cross the same ends of epochs within those.
    planned = len(step_ms) if pace.is_first else min(pace.steps, len(step_ms))
    tail = (
        report.steps_before_the_tail if len(step_ms) - report.steps_before_the_tail >= _SHORTEST_TAIL else 0
    )
    over_epochs_ms = _over_epochs(step_ms, loader, planned, tail) if loader else None
    mean_ms = over_epochs_ms or _within_epochs(step_ms, loader, tail)
    one_off_s = report.warm_up_s - WARM_STEPS * mean_ms / 1000 + left_out_s
    return SteadyTimes(mean_ms, one_off_s, over_epochs_ms is not None)


def _epoch_starts(loader: LoaderReport) -> list[int]:
    """The indices of the steps that hold the end of one epoch and the start of the next."""
    return sorted({first for first in loader.first_steps if first})


def _over_epochs(step_ms: Floats, loader: LoaderReport, planned: int, tail: int) -> float | None:
    """The mean over whole epochs, counted back from the end, or None if epochs are too long for that."""
    starts = _epoch_starts(loader)
    if not starts or starts[0] >= planned:
        return None
    length = starts[-1] - starts[-2] if len(starts) > 1 else starts[0]
    if planned - length < _FIRST_TIMED:
        return None
    # The first epoch's end has costs that come only once, so it counts only if there is no other.
    for first in (max(starts[0] + 1, tail or _settled(step_ms, 0)), _FIRST_TIMED):
        if epochs := (len(step_ms) - first) // length:
            return float(step_ms[-(epochs if first > _FIRST_TIMED else 1) * length :].mean())
    return None


def _within_epochs(step_ms: Floats, loader: LoaderReport | None, tail: int) -> float:
    first = tail or _settled(step_ms, loader.prefetched if loader else 0)
    if loader is None:
        return float(step_ms[first:].mean())
    count = len(step_ms) - first
    if 0 < loader.workers <= count // 2:  # Workers deliver in bursts, of a batch each.
        first += count % loader.workers
    ends = [start for start in _epoch_starts(loader) if first <= start < len(step_ms)]
    timed = np.delete(step_ms, ends)[first:] if len(ends) < count // 2 else step_ms[first:]
    return float(timed.mean()) / (1 if ends else _share_made_in_time(loader, first))


def _settled(step_ms: Floats, prefetched: int) -> int:
    """The index from which steps count. Workers had time to get ahead while the trial waited."""
    after_warm_up = len(step_ms) - _FIRST_TIMED
    return _FIRST_TIMED + min(max(int(_SETTLING_SHARE * after_warm_up), prefetched), after_warm_up // 2)


def _share_made_in_time(loader: LoaderReport, first: int) -> float:
    """The share of the timed batches that the workers made meanwhile. The rest was a head start."""
    ready = [count for steps, count in loader.ready if steps >= first]
    used_up = ready[0] - ready[-1] if ready else 0
    return max(1 - used_up / len(ready), 0.25) if used_up > _USUAL_CHANGE_IN_A_QUEUE else 1
