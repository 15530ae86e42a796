"""Steps that get slower, or that now and then take far longer."""

import numpy as np

from gputui.analysis import timing
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Finding
from gputui.data.run import RunData
from gputui.units import milliseconds, percent

_MIN_STEPS = 40


def slowing_down(run: RunData, metrics: Metrics) -> Finding | None:
    step_ms = timing.undisturbed_ms(run.lead)
    if len(step_ms) < _MIN_STEPS or step_ms.sum() < 1000:
        return None
    step_ms = step_ms[:: (len(step_ms) // timing.SAMPLE_SIZE) | 1]
    first, second, third, last = (float(np.median(quarter)) for quarter in np.array_split(step_ms, 4))
    # Ask for two slow quarters, so that another job that starts near the end is not enough.
    if not (0 < 1.5 * first <= last and third >= 1.25 * first and last >= 0.9 * second):
        return None
    return Finding(
        "slowing_down",
        f"A step took {milliseconds(first)} at first, and {milliseconds(last)} lately.",
        "The run will end later than its start promised, and it may go on slowing.",
        "Look for something that grows: a list of tensors, a kept graph, longer sequences. If nothing "
        "does, check the card's temperature and other jobs on the machine.",
    )


def step_spikes(run: RunData, metrics: Metrics) -> Finding | None:
    timed = run.lead.timed_ms
    if len(timed) < _MIN_STEPS:
        return None
    steps, step_ms = timed.between(timed.span[1] - timing.SAMPLE_SIZE, timed.span[1])
    usual_ms = float(np.median(step_ms))
    spiked = step_ms > max(4 * usual_ms, usual_ms + 20)
    if not 3 <= spiked.sum() < 0.45 * len(steps):
        return None
    lost_pct = 100 * float((step_ms[spiked] - usual_ms).sum() / step_ms.sum())
    gaps = np.diff(steps[spiked])
    period = float(np.median(gaps))
    regular = period > 1 and (np.abs(gaps - period) <= 0.05 * period).mean() >= 0.7
    if lost_pct < 15 or not (regular or (lost_pct >= 30 and spiked.sum() >= 8)):
        return None
    when = f"Every {period:,.0f} steps" if regular else f"At {spiked.sum():,} irregular times"
    return Finding(
        "step_spikes",
        f"{when}, a step takes {milliseconds(float(np.median(step_ms[spiked])))} in place of "
        f"{milliseconds(usual_ms)}.",
        f"Those steps cost {percent(lost_pct)} of the time, and the median step hides them.",
        "See what runs that often: an evaluation, a checkpoint, or workers that restart each epoch."
        if regular
        else "Look for recompilation on new shapes, garbage collection, or a slow disk.",
    )
