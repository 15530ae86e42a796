"""Which steps and which stretch of time a run's statistics are taken from, and which rank is slowest."""

import numpy as np

from gputui.analysis.metrics import speedups
from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.data.series import Floats
from gputui.protocol.series import GpuSeries, StepSeries

SAMPLE_SIZE = 10_000
"""While a run is live its medians come from so many steps, so that they cost no more as it grows."""
NVML_LAG_S = 0.25
"""A reading covers the moments before it, so the first ones of a window belong to the warm-up."""
_RECENT_SAMPLES = 100


def timed_window(run: RunData) -> tuple[float, float] | None:
    """The Unix times from the start of the first settled step to the end of the last."""
    timed = speedups.settled_ms(run)
    return window(run.lead, *timed.span) if len(timed) else None


def busy_window(run: RunData) -> tuple[float, float] | None:
    """When the card's readings are the job's. A process that was running already is taken to be busy."""
    return (run.meta.created, run.latest_t) if run.traits.is_attached else timed_window(run)


def window(rank: Rank, first: float, last: float) -> tuple[float, float] | None:
    """From the start of one step to the end of another, in Unix time."""
    ends = rank.series[StepSeries.TIME]
    first_end, last_end = ends.at(first), ends.at(last)
    if first_end is None or last_end is None:
        return None
    return first_end - (rank.timed_ms.at(first) or 0) / 1000, last_end


def undisturbed_steps(run: RunData) -> tuple[float, float] | None:
    """The first and the last step of the longest stretch with no profiler, once the speed-ups have settled.

    A profiler leaves the card idle for seconds, and torch's slows every later kernel launch a little.
    """
    if not len(timed := speedups.settled_ms(run)):
        return None
    first, last = timed.span
    profiled_steps, _ = run.lead.series[StepSeries.PROFILED].between(first, last)
    edges = np.concatenate([[first - 1], profiled_steps, [last + 1]])
    longest = int(np.diff(edges).argmax())
    return float(edges[longest] + 1), float(edges[longest + 1] - 1)


def undisturbed_ms(run: RunData) -> Floats:
    """The step times of the longest stretch with no profiler."""
    if run.lead.facts.speedup_steps and not run.lead.profiles:
        return speedups.settled_ms(
            run
        ).y  # A speed-up's checks recur, and leave the later steps as they were.
    steps = undisturbed_steps(run)
    return run.lead.timed_ms.values_between(steps[0] - 1, steps[1]) if steps else np.empty(0)


def gpu_readings(run: RunData, name: GpuSeries) -> Floats:
    """The readings of the cards in use, during the longest stretch with no profiler."""
    steps = undisturbed_steps(run)
    during = window(run.lead, *steps) if steps else None
    if run.traits.is_attached:
        during = busy_window(run)
    if not (during and run.used_cards):
        return np.empty(0)
    start, end = during[0] + NVML_LAG_S, during[1]
    values = np.concatenate([card.series[name].values_between(start, end) for card in run.used_cards])
    return values[:: len(values) // SAMPLE_SIZE + 1]


def own_work_ms(rank: Rank) -> float | None:
    """The median time of a rank's recent steps without their backward pass.

    Ranks wait for each other in that pass, so their whole steps all take the same time.
    """
    steps, backward = rank.series[StepSeries.BACKWARD_MS].latest(_RECENT_SAMPLES)
    timed, whole = rank.timed_ms.lookup(steps)
    return float(np.median(whole - backward[timed])) if len(whole) else None


def work_by_rank(run: RunData) -> dict[int, float]:
    return {number: ms for number, rank in run.ranks.items() if (ms := own_work_ms(rank)) is not None}


def slowest_rank(run: RunData) -> int | None:
    work = work_by_rank(run)
    return max(work, key=work.__getitem__) if len(work) > 1 else None
