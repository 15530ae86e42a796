"""What the search's trials have shown so far."""

import math
import statistics
from collections.abc import Iterable
from typing import Literal, NamedTuple

from gputui.analysis.tuning import agreement, same_data
from gputui.analysis.tuning.measurement import BASELINE, Changes, Measurement
from gputui.protocol.speedups import ENGINES, SpeedUp

SMALLEST_GAIN = 1.03
_LEAST_NOISE = 0.01
_MOST_HANDICAP = 0.07


class Fault(NamedTuple):
    outcome: Literal["failed", "changes_results", "not_tried"]
    """The last is for a loss that has strayed, with no time left to see whether the baseline's does too."""
    reason: str
    is_in_the_data: bool = False
    may_be_chance: bool = False


def fault_of(baselines: list[Measurement], trials: list[Measurement], *, screening: bool) -> Fault | None:
    """What is wrong with some trials of one set of speed-ups, if anything is."""
    for one in trials:
        if one.failure and one.first_non_finite_step is None:
            return Fault("failed", one.failure)
        if SpeedUp.WORKERS in one.changes and (
            words := same_data.difference([baseline.loaders for baseline in baselines], one.loaders)
        ):
            return Fault("changes_results", words, is_in_the_data=True)
    ours, theirs = [one.losses for one in baselines], [one.losses for one in trials]
    found = agreement.disagreement(ours, theirs, screening=screening)
    return Fault("changes_results", found.words, may_be_chance=found.may_be_chance) if found else None


def faults_of_each(baselines: list[Measurement], trials: list[Measurement]) -> list[Fault]:
    """The faults that show in a single trial."""
    return [fault for one in trials if (fault := fault_of(baselines, [one], screening=True))]


def steps_compared(baselines: list[Measurement], trials: list[Measurement]) -> int:
    return agreement.steps_in_common([one.losses for one in baselines], [one.losses for one in trials])


class Evidence:
    def __init__(self) -> None:
        self.trials: dict[Changes, list[Measurement]] = {}
        self.faults: dict[Changes, Fault] = {}
        self.blamed: dict[SpeedUp, Fault] = {}
        self.cut: list[Measurement] = []
        """The trials that there was no time for."""

    def add(self, measurements: list[Measurement]) -> None:
        for one in measurements:
            is_a_bad_baseline = not one.changes and (one.failure or one.first_non_finite_step)
            if one.was_cut:
                self.cut.append(one)
            elif not is_a_bad_baseline:
                self.trials.setdefault(one.changes, []).append(one)
        # Each new baseline tells more of the noise, so all are judged again.
        has_new_baselines = any(not one.changes for one in measurements)
        for changes in (
            self.trials if has_new_baselines else dict.fromkeys(one.changes for one in measurements)
        ):
            if changes and (fault := self._fault_in(changes)):
                self.faults[changes] = fault
            else:
                self.faults.pop(changes, None)

    def _fault_in(self, changes: Changes) -> Fault | None:
        """A loss that may have strayed by chance is left to the proof, unless it has in most runs."""
        faults = self.faults_of_runs(changes)
        if certain := [fault for fault in faults if not fault.may_be_chance]:
            return certain[0]
        return faults[0] if len(faults) > len(self.trials.get(changes, [])) / 2 else None

    def faults_of_runs(self, changes: Changes, more_baselines: Iterable[Measurement] = ()) -> list[Fault]:
        """The faults that show in single runs of a set."""
        return faults_of_each([*self.baselines, *more_baselines], self.trials.get(changes, []))

    @property
    def baselines(self) -> list[Measurement]:
        return self.trials.get(BASELINE, [])

    @property
    def in_doubt(self) -> list[Changes]:
        """The sets whose only run may have strayed by chance, unless a blamed change explains it."""
        return [
            changes
            for changes, fault in self.faults.items()
            if fault.may_be_chance and len(self.trials[changes]) == 1 and not changes & self.culprits
        ]

    @property
    def culprits(self) -> Changes:
        return frozenset(self.blamed)

    @property
    def sound(self) -> list[Changes]:
        """The sets that ran well, and hold nothing that has done harm elsewhere."""
        return [one for one in self.trials if one not in self.faults and not one & self.culprits]

    def step_ms(self, changes: Changes) -> float:
        return statistics.geometric_mean(one.step_ms for one in self.trials[changes] if one.is_timed)

    def gain(self, changes: Changes, over: Changes = BASELINE) -> float:
        return self.step_ms(over) / self.step_ms(changes)

    def fastest(self) -> Changes:
        """Of two that are about as fast, the one with fewer changes, or without CUDA graphs.

        A set that compiles must also win by the noise. Each change that is left out of it compiles anew.
        """
        handicap = 1 + min(self.noise()[0], _MOST_HANDICAP)
        times_ms = {one: self.step_ms(one) * (handicap if one & ENGINES else 1) for one in self.sound}
        least_ms = min(times_ms.values())
        near = [one for one, step_ms in times_ms.items() if step_ms < least_ms * SMALLEST_GAIN]
        return min(near, key=lambda one: (len(one), SpeedUp.CUDA_GRAPHS in one, self.step_ms(one)))

    def noise(self) -> tuple[float, int]:
        """How much identical trials differ, as the spread of a logarithm, and its degrees of freedom.

        A step that has become launch-bound is noisier than the baseline's, so the baseline cannot lower it.
        """
        sound = self.sound
        overall, tuned = self._spread(sound), self._spread([one for one in sound if one])
        return max(overall[0], tuned[0], _LEAST_NOISE), overall[1]

    def _spread(self, sets: list[Changes]) -> tuple[float, int]:
        groups = [[math.log(one.step_ms) for one in self.trials[changes]] for changes in sets]
        freedom = sum(len(group) - 1 for group in groups)
        squares = sum(statistics.pvariance(group) * len(group) for group in groups)
        return (math.sqrt(squares / freedom) if freedom else 0), freedom

    def is_beyond_noise(self, gain: float, runs: tuple[int, int], confidence: float) -> bool:
        """Whether a gain between the means of so many runs is more than chance would give."""
        from scipy.special import stdtrit

        spread, freedom = self.noise()
        if not freedom or gain < SMALLEST_GAIN:
            return False
        error = spread * math.sqrt(1 / runs[0] + 1 / runs[1])
        return math.log(gain) > float(stdtrit(freedom, confidence)) * error
