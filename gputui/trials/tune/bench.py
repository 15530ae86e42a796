"""What the search asks for, and what it knows of the time and the room that it has."""

import math
import statistics
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gputui.analysis.tuning.measurement import Changes, Measurement
from gputui.protocol.trials import Pace

ENDING_S = 1.0
"""About what it takes to end a trial and read it."""


class TrialRequest(NamedTuple):
    changes: Changes
    pace: Pace


class Round(NamedTuple):
    """Trials that do not depend on each other, in the order in which they are timed."""

    purpose: str
    requests: list[TrialRequest]
    ends_with_s: float
    """It is cut short when only so much of the budget is left."""
    expected_s: float = 0
    """About how long the timed steps of each take."""


Outcome = TypeVar("Outcome")
Asking = Generator[Round, list[Measurement], Outcome]
"""A part of the search. It yields rounds, and is sent a measurement for each of their trials."""


@dataclass
class Bench:
    budget_s: float
    left_s: Callable[[], float]
    width: int = 1
    """How many trials may start side by side."""

    def cost_s(self, like: list[Measurement], timed_s: list[float]) -> float:
        """About what trials take that start as these did, and are timed for so long each."""
        starts: dict[Changes, list[float]] = {}
        for one in like:
            starts.setdefault(one.changes, []).append(one.start_s)
        # A later start is quicker than the first, which may have had to compile.
        start_s = max(statistics.median_low(times) for times in starts.values())
        return math.ceil(len(timed_s) / self.width) * (start_s + ENDING_S) + sum(timed_s)
