"""The ablation in `tune`: drops the speed-ups that add nothing, by leaving each one out in turn."""

import statistics
from collections.abc import Callable

from gputui.analysis.tuning.measurement import Measurement, SpeedUpSet
from gputui.protocol.speedups import SpeedUp, in_order
from gputui.trials.tune.budget import Rounds
from gputui.trials.tune.evidence import SMALLEST_GAIN, Evidence

_PASSES = 3
_CONFIDENCE = 0.988
"""For each pass, so that a change that does nothing passes any of the three under 5% of the time."""
_CONFIDENCE_OF_A_LOSS = 0.995

Measure = Callable[[list[SpeedUpSet]], Rounds[list[Measurement]]]


class Pruning:
    """It goes by fresh trials alone. The one that made a set look the fastest was likely a lucky one."""

    def __init__(self, evidence: Evidence, measure: Measure, changes: SpeedUpSet) -> None:
        self.kept = changes
        self.gains: dict[SpeedUp, list[float]] = {change: [] for change in in_order(changes)}
        """For each change, how much slower each pass found the set without it."""
        self.undecided = set(changes)
        self._evidence, self._measure, self._whole = evidence, measure, changes

    @property
    def needed(self) -> SpeedUpSet:
        """The changes that have been shown to add to the others."""
        return self.kept - self.undecided

    def run(self) -> Rounds[None]:
        for attempt in range(1, _PASSES + 1):
            # The proof itself tests a change that is left alone.
            if len(self.kept) < 2 or not self.undecided:
                break
            has_had_time = yield from self._leave_each_out()
            if self.kept not in self._evidence.healthy:
                return
            self._decide(is_last=attempt == _PASSES)
            if not has_had_time:
                return
        yield from self._restore_what_was_needed()

    def _leave_each_out(self) -> Rounds[bool]:
        doubted = in_order(self.undecided)
        whole, *parts = yield from self._measure([self.kept, *(self.kept - {change} for change in doubted)])
        for change, part in zip(doubted, parts, strict=True):
            if part.changes in self._evidence.faults:
                self.undecided.remove(change)  # The rest does not work without it.
            elif whole.is_timed and part.is_timed:
                self.gains[change].append(part.step_ms / whole.step_ms)
        return not any(trial.was_cut for trial in (whole, *parts))

    def _decide(self, *, is_last: bool) -> None:
        for change in in_order(self.undecided):
            if not (gains := self.gains[change]):
                continue
            gain = statistics.geometric_mean(gains)
            if self._evidence.is_beyond_noise(gain, (len(gains), len(gains)), _CONFIDENCE):
                self.undecided.remove(change)
            elif (gain < SMALLEST_GAIN or is_last) and not self._is_the_best_candidate(change):
                self.undecided.remove(change)
                self.kept -= {change}

    def _is_the_best_candidate(self, change: SpeedUp) -> bool:
        """Whether nothing else has been shown to help, and this one has looked the best."""
        if self.needed:
            return False
        means = {
            change: statistics.geometric_mean(self.gains[change] or [1]) for change in in_order(self.kept)
        }
        return change == max(means, key=means.__getitem__)

    def _restore_what_was_needed(self) -> Rounds[None]:
        """Puts back a change that was dropped wrongly.

        Of two changes that do the same, each looks idle beside the other, and so both may have gone.
        """
        evidence = self._evidence
        while self.kept != self._whole:
            if self.kept not in evidence.trials:
                yield from self._measure([self.kept])
            if self.kept not in evidence.trials or not self._is_worse_than_the_whole():
                return
            larger = [self.kept | {change} for change in in_order(self._whole - self.kept)]
            if untried := [changes for changes in larger if changes not in evidence.trials]:
                yield from self._measure(untried)
            healthy = [changes for changes in larger if changes in evidence.healthy]
            self.kept = min(healthy, key=evidence.step_ms, default=self._whole)

    def _is_worse_than_the_whole(self) -> bool:
        evidence = self._evidence
        if self.kept not in evidence.healthy:
            return True
        fresh = evidence.trials[self._whole][1:]
        gain = evidence.step_ms(self.kept) / statistics.geometric_mean(trial.step_ms for trial in fresh)
        return evidence.is_beyond_noise(
            gain, (len(fresh), len(evidence.trials[self.kept])), _CONFIDENCE_OF_A_LOSS
        )
