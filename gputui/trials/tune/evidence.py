"""The measurements of `tune` so far, by set of speed-ups: faults, gains and the noise between runs."""

import math
import statistics
from collections.abc import Iterable
from typing import Literal, NamedTuple

from gputui.analysis.tuning import loss_agreement, same_data
from gputui.analysis.tuning.measurement import BASELINE, Measurement, SpeedUpSet
from gputui.protocol.speedups import ENGINES, SpeedUp

SMALLEST_GAIN = 1.03
_MIN_NOISE = 0.01
_MAX_HANDICAP = 0.07


class Fault(NamedTuple):
    outcome: Literal["failed", "changes_results", "not_tried"]
    """The last is for a loss that has strayed, with no time left to see whether the baseline's does too."""
    reason: str
    culprit: SpeedUp | None = None
    """The change that is to blame, where the trial itself shows that."""
    may_be_chance: bool = False


def fault_of(baselines: list[Measurement], trials: list[Measurement], *, screening: bool) -> Fault | None:
    """What is wrong with some trials of one set of speed-ups, if anything is."""
    for trial in trials:
        if trial.failure and trial.first_non_finite_step is None:
            return Fault("failed", trial.failure)
        if SpeedUp.WORKERS in trial.changes and (
            reason := same_data.difference([baseline.loaders for baseline in baselines], trial.loaders)
        ):
            return Fault("changes_results", reason, SpeedUp.WORKERS)
        for name, why in trial.turned_off.items():
            return Fault("failed", why, name)
    ours, theirs = [baseline.losses for baseline in baselines], [trial.losses for trial in trials]
    found = loss_agreement.disagreement(ours, theirs, screening=screening)
    return Fault("changes_results", found.message, may_be_chance=found.may_be_chance) if found else None


def faults_of_each(baselines: list[Measurement], trials: list[Measurement]) -> list[Fault]:
    """The faults that show in a single trial."""
    return [fault for trial in trials if (fault := fault_of(baselines, [trial], screening=True))]


def steps_compared(baselines: list[Measurement], trials: list[Measurement]) -> int:
    return loss_agreement.steps_in_common(
        [baseline.losses for baseline in baselines], [trial.losses for trial in trials]
    )


class Evidence:
    def __init__(self) -> None:
        self.trials: dict[SpeedUpSet, list[Measurement]] = {}
        self.faults: dict[SpeedUpSet, Fault] = {}
        self.blamed: dict[SpeedUp, Fault] = {}
        self.cut: list[Measurement] = []
        """The trials that there was no time for."""

    def add(self, measurements: list[Measurement]) -> None:
        for trial in measurements:
            is_a_bad_baseline = not trial.changes and (trial.failure or trial.first_non_finite_step)
            if trial.was_cut:
                self.cut.append(trial)
            elif not is_a_bad_baseline:
                self.trials.setdefault(trial.changes, []).append(trial)
        # Each new baseline tells more of the noise, so all are judged again.
        has_new_baselines = any(not trial.changes for trial in measurements)
        for changes in (
            self.trials if has_new_baselines else dict.fromkeys(trial.changes for trial in measurements)
        ):
            if changes and (fault := self._fault_in(changes)):
                self.faults[changes] = fault
            else:
                self.faults.pop(changes, None)

    def _fault_in(self, changes: SpeedUpSet) -> Fault | None:
        """A loss that may have strayed by chance is left to the proof, unless it has in most runs."""
        faults = self.faults_of_runs(changes)
        if certain := [fault for fault in faults if not fault.may_be_chance]:
            return certain[0]
        return faults[0] if len(faults) > len(self.trials.get(changes, [])) / 2 else None

    def faults_of_runs(self, changes: SpeedUpSet, more_baselines: Iterable[Measurement] = ()) -> list[Fault]:
        """The faults that show in single runs of a set."""
        return faults_of_each([*self.baselines, *more_baselines], self.trials.get(changes, []))

    @property
    def baselines(self) -> list[Measurement]:
        return self.trials.get(BASELINE, [])

    @property
    def in_doubt(self) -> list[SpeedUpSet]:
        """The sets whose only run may have strayed by chance, unless a blamed change explains it."""
        return [
            changes
            for changes, fault in self.faults.items()
            if fault.may_be_chance and len(self.trials[changes]) == 1 and not changes & self.culprits
        ]

    @property
    def culprits(self) -> SpeedUpSet:
        return frozenset(self.blamed)

    @property
    def healthy(self) -> list[SpeedUpSet]:
        """The sets that ran well, and hold nothing that has done harm elsewhere."""
        return [
            changes for changes in self.trials if changes not in self.faults and not changes & self.culprits
        ]

    def step_ms(self, changes: SpeedUpSet) -> float:
        return statistics.geometric_mean(trial.step_ms for trial in self.trials[changes] if trial.is_timed)

    def gain(self, changes: SpeedUpSet, over: SpeedUpSet = BASELINE) -> float:
        return self.step_ms(over) / self.step_ms(changes)

    def fastest(self) -> SpeedUpSet:
        """Of two that are about as fast, the one with fewer changes, or without CUDA graphs.

        A set that compiles must also win by the noise. Each change that is left out of it compiles anew.
        """
        handicap = 1 + min(self.noise()[0], _MAX_HANDICAP)
        times_ms = {
            changes: self.step_ms(changes) * (handicap if changes & ENGINES else 1)
            for changes in self.healthy
        }
        least_ms = min(times_ms.values())
        near = [changes for changes, step_ms in times_ms.items() if step_ms < least_ms * SMALLEST_GAIN]
        return min(
            near, key=lambda changes: (len(changes), SpeedUp.CUDA_GRAPHS in changes, self.step_ms(changes))
        )

    def noise(self) -> tuple[float, int]:
        """How much identical trials differ, as the spread of a logarithm, and its degrees of freedom.

        A step that has become launch-bound is noisier than the baseline's, so the baseline cannot lower it.
        """
        healthy = self.healthy
        overall, tuned = self._spread(healthy), self._spread([changes for changes in healthy if changes])
        return max(overall[0], tuned[0], _MIN_NOISE), overall[1]

    def _spread(self, sets: list[SpeedUpSet]) -> tuple[float, int]:
        groups = [[math.log(trial.step_ms) for trial in self.trials[changes]] for changes in sets]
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
