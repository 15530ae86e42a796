"""The time that the search of `tune` has, and the rounds of trials that it asks for."""

import math
import statistics
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gputui.analysis.tuning.measurement import Measurement, SpeedUpSet
from gputui.protocol.trials import Pace

ENDING_S = 1.0
"""About what it takes to end a trial and read it."""
_CACHED_SHARE = 0.5
"""At most about this much of the time to compile is left once the kernels are cached."""


class TrialRequest(NamedTuple):
    changes: SpeedUpSet
    pace: Pace


class Round(NamedTuple):
    """Trials that do not depend on each other, in the order in which they are timed."""

    purpose: str
    requests: list[TrialRequest]
    ends_with_s: float
    """It is cut short when only so much of the budget is left."""
    expected_s: float = 0
    """About how long the timed steps of each take."""


Result = TypeVar("Result")
Rounds = Generator[Round, list[Measurement], Result]
"""A part of the search. It yields rounds, and is sent a measurement for each of their trials."""


@dataclass
class Budget:
    total_s: float
    left_s: Callable[[], float]
    concurrency: int = 1
    """How many trials may start side by side."""

    def cost_s(self, similar: list[Measurement], timed_s: list[float]) -> float:
        """About what trials take that start as these did, and are timed for so long each."""
        return math.ceil(len(timed_s) / self.concurrency) * (_next_start_s(similar) + ENDING_S) + sum(timed_s)


def _next_start_s(similar: list[Measurement]) -> float:
    """How long the slowest set will take to start. The first start may have had to compile."""
    starts: dict[SpeedUpSet, list[float]] = {}
    for trial in similar:
        starts.setdefault(trial.changes, []).append(trial.start_s)
    least_s = min(trial.start_s for trial in similar)
    return max(
        statistics.median_low(times) if len(times) > 1 else least_s + _CACHED_SHARE * (times[0] - least_s)
        for times in starts.values()
    )
