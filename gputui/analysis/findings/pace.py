"""Steps that get slower."""

import numpy as np

from gputui.analysis import timing
from gputui.analysis.findings.episodes import work_varies
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Finding
from gputui.data.run import RunData
from gputui.units import milliseconds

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
    if work_varies(run):
        return None
    return Finding(
        "slowing_down",
        f"A step took {milliseconds(first)} at first, and {milliseconds(last)} lately.",
        "The run will end later than its start promised, and it may go on slowing.",
        "Look for something that grows: a list of tensors, a kept graph, longer sequences. If nothing "
        "does, check the card's temperature and other jobs on the machine.",
    )
