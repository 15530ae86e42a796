"""Speed ratios with confidence intervals. The unit is the run, as runs differ far more than their steps."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gputui.config.run_config import SpeedSample

Outcome = Literal["baseline", "faster", "slower", "unclear"]

SMALLEST_DIFFERENCE = 0.01


class Ratio(NamedTuple):
    value: float
    interval: tuple[float, float] | None
    """The 95% confidence interval, or None with one run a side."""

    @property
    def outcome(self) -> Outcome:
        if self.interval and abs(self.value - 1) > SMALLEST_DIFFERENCE:
            if self.interval[0] > 1:
                return "faster"
            if self.interval[1] < 1:
                return "slower"
        return "unclear"


def by_throughput(samples: Sequence[SpeedSample]) -> bool:
    """Whether to judge by throughput, which is fair to a larger batch. All runs need it in the same unit."""
    return (
        all(sample.throughput for sample in samples)
        and len({sample.throughput_unit for sample in samples}) == 1
    )


def speeds(samples: Sequence[SpeedSample], throughput: bool) -> list[float]:
    """Each run's speed: its throughput, or else steps a ms by the mean, which counts rare slow steps too."""
    return [
        sample.throughput or 0 if throughput else 1 / (sample.mean_step_ms or sample.median_step_ms)
        for sample in samples
    ]


def ratio(baseline: Sequence[float], other: Sequence[float]) -> Ratio:
    """The ratio of the geometric means, with Welch's interval on the logarithms."""
    sides = [[math.log(value) for value in side] for side in (baseline, other)]
    difference = statistics.fmean(sides[1]) - statistics.fmean(sides[0])
    repeated = [side for side in sides if len(side) > 1]
    if not repeated:
        return Ratio(math.exp(difference), None)
    if len(repeated) == 1:
        # A lone run is taken to be as noisy as the repeated ones.
        count = len(repeated[0])
        variance, freedom = statistics.variance(repeated[0]) * (1 + 1 / count), count - 1.0
    else:
        parts = [(statistics.variance(side) / len(side), len(side) - 1) for side in sides]
        variance = sum(part for part, _ in parts)
        freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts) if variance > 1e-30 else 1
    from scipy.special import stdtrit

    margin = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
    return Ratio(math.exp(difference), (math.exp(difference - margin), math.exp(difference + margin)))
