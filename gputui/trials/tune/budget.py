"""The time that the search of `tune` has, and the rounds of trials that it asks for."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gputui.analysis.tuning.measurement import Measurement, SpeedUpSet
from gputui.protocol.trials import Pace

FIRST_RESULT_S = 180.0
"""The search plans to have proved what `auto` keeps by then."""
ENDING_S = 1.0
"""About what it takes to end a trial and read it."""
LAST_MOMENTS_S = 2.0


class TrialRequest(NamedTuple):
    changes: SpeedUpSet
    """By name. Its pace may let it choose more."""
    pace: Pace

    @property
    def is_baseline(self) -> bool:
        return not (self.changes or self.pace.choosing)


class Round(NamedTuple):
    """Trials that do not depend on each other, in the order in which they are timed."""

    purpose: str
    requests: list[TrialRequest]
    ends_with_s: float = LAST_MOMENTS_S
    """It is cut short when only so much of the budget is left."""
    expected_s: float = 0
    """About how long the turn of each takes."""


Result = TypeVar("Result")
Rounds = Generator[Round, list[Measurement], Result]
"""A part of the search. It yields rounds, and is sent a measurement for each of their trials."""


@dataclass
class Budget:
    total_s: float
    left_s: Callable[[], float]
    concurrency: int = 1
    """How many trials may start side by side."""

    def until_the_first_result_s(self) -> float:
        return min(FIRST_RESULT_S, self.total_s) - (self.total_s - self.left_s())

    def cost_s(self, start_s: float, turns_s: list[float]) -> float:
        """About what trials take that need so long to start, and then have these turns."""
        batches = math.ceil(len(turns_s) / self.concurrency)
        return batches * start_s + sum(turns_s) + ENDING_S * len(turns_s)
