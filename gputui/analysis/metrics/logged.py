"""The job's own metrics: each once, under the name that a person sees."""

from dataclasses import dataclass

import numpy as np

from gputui.data.run import RunData
from gputui.data.series import Series
from gputui.protocol.series import StepSeries

VAL_LOSS = str(StepSeries.VAL_LOSS)


@dataclass(frozen=True)
class Summary:
    """The extremes are those of the finite values, and None if there is none."""

    last: float
    min: float | None
    min_step: int | None
    max: float | None
    max_step: int | None


def curves(run: RunData) -> dict[str, Series]:
    """By name. A value belongs to step floor(x): several in one step have fractions, and 0 is before step 1."""
    own = {str(name): run.lead.series[name] for name in (StepSeries.VAL_LOSS, StepSeries.GRAD_NORM)}
    return {name: series for name, series in (own | run.lead.logged).items() if len(series)}


def summaries(run: RunData) -> dict[str, Summary]:
    return {name: summary(series) for name, series in curves(run).items()}


def summary(series: Series) -> Summary:
    steps, values = series.outline()
    last, finite = float(values[-1]), np.isfinite(values)
    if not finite.any():
        return Summary(last, None, None, None, None)
    steps, values = steps[finite], values[finite]
    low, high = values.argmin(), values.argmax()
    return Summary(last, float(values[low]), int(steps[low]), float(values[high]), int(steps[high]))
