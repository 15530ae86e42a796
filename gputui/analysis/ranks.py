"""Which rank the others wait for."""

import numpy as np

from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.protocol.series import StepSeries

_RECENT_SAMPLES = 100


def own_work_ms(rank: Rank) -> float | None:
    """The median time of a rank's recent steps without their backward pass.

    Ranks wait for each other in that pass, so their whole steps all take the same time.
    """
    steps, backward = rank.series[StepSeries.BACKWARD_MS].latest(_RECENT_SAMPLES)
    timed, whole = rank.timed_ms.lookup(steps)
    return float(np.median(whole - backward[timed])) if len(whole) else None


def work_by_rank(run: RunData) -> dict[int, float]:
    return {number: ms for number, rank in run.ranks.items() if (ms := own_work_ms(rank)) is not None}


def slowest(run: RunData) -> int | None:
    work = work_by_rank(run)
    return max(work, key=work.__getitem__) if len(work) > 1 else None
