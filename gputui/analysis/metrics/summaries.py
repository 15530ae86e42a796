"""What a verdict keeps of the job's own metrics. A list of runs reads these without loading numpy."""

from collections.abc import Iterable
from dataclasses import dataclass

from gputui.protocol.metric_names import is_a_result, is_held_out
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


def leading(names: Iterable[str]) -> list[str]:
    """The metrics that say how good the model is: validation loss, other held-out ones, then the rest."""
    results = [name for name in names if name == VAL_LOSS or is_a_result(name)]
    return sorted(results, key=lambda name: (name != VAL_LOSS, not is_held_out(name)))
