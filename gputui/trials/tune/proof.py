"""Confirming a set of speed-ups against the baseline, in fresh runs that take turns."""

import itertools
import math
from collections.abc import Iterator

from gputui.analysis.compare import statistics
from gputui.analysis.tuning.measurement import BASELINE, Measurement, SpeedUpSet
from gputui.protocol.trials import Pace
from gputui.trials.tune.budget import Budget, Round, Rounds, TrialRequest
from gputui.trials.tune.evidence import SMALLEST_GAIN, Evidence, Fault, fault_of, faults_of_each

USUAL_STEPS = 300
FEWEST_PAIRS, USUAL_PAIRS = 2, 3
_PAIRS_FOR_A_CLEAR_GAIN, _PAIRS_FOR_A_SMALL_GAIN = 4, 6
_CLEAR_GAIN_IN_SPREADS = 5
_WORTH_MORE_PAIRS = 1.1
_EXTRA_BASELINES, _MAX_EXTRA_ROUNDS = 4, 3
_LONG_STEPS, _LONG_RUN_S = 1000, 8.0
"""Short steps get a longer proof: so many, if the baseline makes them in so long."""
_SHARE_TO_PLAN_ON = 0.85
_MIN_TAIL_S = 1.0
_LAST_MOMENTS_S = 2.0


def cost_s(evidence: Evidence, budget: Budget, changes: SpeedUpSet, pace: Pace, pairs: int) -> float:
    """About how long a proof at this pace takes."""
    sides = [BASELINE, changes if changes in evidence.healthy else BASELINE]
    timed_s = [pace.steps * evidence.step_ms(side) / 1000 + pace.least_s for side in sides]
    return budget.cost_s([trial for side in sides for trial in evidence.trials[side]], timed_s * pairs)


class Proof:
    def __init__(self, changes: SpeedUpSet, draws: Iterator[int]) -> None:
        self.changes = changes
        self.baselines: list[Measurement] = []
        self.trials: list[Measurement] = []
        self.fault: Fault | None = None
        self.baseline_failure: str | None = None
        self.is_over = self.was_cut = False
        self._draws = draws

    @property
    def ratio(self) -> statistics.Ratio | None:
        """The gain and its interval. None until there are enough pairs."""
        if len(self.trials) < FEWEST_PAIRS or self.fault or self.baseline_failure:
            return None
        return statistics.ratio(
            *([1 / trial.step_ms for trial in side] for side in (self.baselines, self.trials))
        )

    @property
    def holds(self) -> bool:
        ratio = self.ratio if self.is_over else None
        return ratio is not None and ratio.outcome == "faster" and ratio.value >= SMALLEST_GAIN

    def run(self, evidence: Evidence, budget: Budget, search_pace: Pace) -> Rounds[None]:
        """The number of pairs is set beforehand, and doubled at most once. More looks would let luck in."""
        pairs, pace = self._plan(evidence, budget, search_pace)
        yield from self._run_pairs(evidence, budget, pace, pairs)
        ratio = self.ratio
        if ratio and ratio.outcome == "unclear" and ratio.value > _WORTH_MORE_PAIRS:
            yield from self._run_pairs(evidence, budget, pace, pairs)
        if self.trials and not self.fault:
            self.fault = self._judge(evidence, self.baselines)
            if self.fault and self.fault.may_be_chance:
                yield from self._rule_out_chance(evidence, budget, pace)
        self.is_over = True

    def _judge(self, evidence: Evidence, baselines: list[Measurement]) -> Fault | None:
        """A run of this set that strayed in the search still counts, unless these baselines explain it."""
        fault = fault_of(baselines, self.trials, screening=False)
        return fault or next(iter(evidence.faults_of_runs(self.changes, baselines)), None)

    def _rule_out_chance(self, evidence: Evidence, budget: Budget, pace: Pace) -> Rounds[None]:
        """Runs more baselines. If a script's loss jumps now and then, a few runs may all have missed that."""
        if len(self._faults(evidence)) == len(self.trials):  # It is far off in every run.
            return
        baselines, timed_s = list(self.baselines), evidence.step_ms(BASELINE) / 1000 * pace.steps
        for _ in range(_MAX_EXTRA_ROUNDS):
            paces = [pace._replace(draw=next(self._draws), tail_s=0) for _ in range(_EXTRA_BASELINES)]
            requests = [TrialRequest(BASELINE, drawn) for drawn in paces]
            runs = yield Round("measuring the loss's noise", requests, _LAST_MOMENTS_S, timed_s)
            baselines += [run for run in runs if run.is_timed and run.first_non_finite_step is None]
            self.fault = self._judge(evidence, baselines)
            if self.fault is None:
                return
            # If the fault is real, the other changes need a proof of their own.
            if budget.left_s() < 2 * cost_s(evidence, budget, self.changes, pace, USUAL_PAIRS):
                break
        # Against fewer baselines, one stray is too often chance to be called harm.
        has_made_all = len(baselines) - len(self.baselines) == _EXTRA_BASELINES * _MAX_EXTRA_ROUNDS
        if self.fault and not has_made_all and self._agree_but_for_one(baselines):
            doubt = "there was no time to see whether the baseline's strays as far"
            self.fault = Fault("not_tried", f"in one run, {self.fault.reason}; {doubt}")

    def _agree_but_for_one(self, baselines: list[Measurement]) -> bool:
        rests = itertools.combinations(self.trials, max(len(self.trials) - 1, 1))
        return any(fault_of(baselines, list(rest), screening=False) is None for rest in rests)

    def _run_pairs(self, evidence: Evidence, budget: Budget, pace: Pace, pairs: int) -> Rounds[None]:
        timed_s = (evidence.step_ms(BASELINE) + evidence.step_ms(self.changes)) / 2000 * pace.steps
        while pairs and not (self.fault or self.baseline_failure):
            count = min(max(budget.concurrency // 2, 1), pairs)
            requests = []
            for number in range(len(self.trials), len(self.trials) + count):
                drawn = pace._replace(draw=next(self._draws))
                # Every other pair runs backwards, so that drift favours neither side.
                sides = (self.changes, BASELINE) if number % 2 else (BASELINE, self.changes)
                requests += [TrialRequest(side, drawn) for side in sides]
            pairs -= count
            self._add((yield Round("proving", requests, _LAST_MOMENTS_S, timed_s)))
            self.fault = next((fault for fault in self._faults(evidence) if not fault.may_be_chance), None)

    def stop(self, measurements: list[Measurement], evidence: Evidence) -> None:
        """Takes what the round that was stopped has measured. A loss that has strayed now stays a fault."""
        if not self.fault:  # Otherwise the round held no pairs, but more baselines.
            self._add(measurements)
            self.fault = next(iter(self._faults(evidence)), None)

    def _add(self, measurements: list[Measurement]) -> None:
        for pair in zip(measurements[::2], measurements[1::2], strict=True):
            baseline, trial = sorted(pair, key=lambda trial: len(trial.changes))
            if step := baseline.first_non_finite_step:
                self.baseline_failure = f"Its loss is not finite at step {step:,}."
            elif baseline.failure:
                self.baseline_failure = baseline.failure
            elif baseline.was_cut or trial.was_cut:
                self.was_cut = True
            else:
                self.baselines.append(baseline)
                self.trials.append(trial)

    def _faults(self, evidence: Evidence) -> list[Fault]:
        return faults_of_each(self.baselines + evidence.baselines, self.trials)

    def _plan(self, evidence: Evidence, budget: Budget, pace: Pace) -> tuple[int, Pace]:
        """The most pairs and the longest runs that fit. Length comes first, as it shows a late divergence."""
        step_s = evidence.step_ms(BASELINE) / 1000
        is_clear = math.log(evidence.gain(self.changes)) > _CLEAR_GAIN_IN_SPREADS * evidence.noise()[0]
        most_pairs = _PAIRS_FOR_A_CLEAR_GAIN if is_clear else _PAIRS_FOR_A_SMALL_GAIN
        usual = max(USUAL_STEPS, pace.steps)
        choices = [(most_pairs, max(usual, min(_LONG_STEPS, int(_LONG_RUN_S / step_s))))]
        choices += [(pairs, usual) for pairs in range(most_pairs, USUAL_PAIRS - 1, -1)]
        choices += [(USUAL_PAIRS, steps) for steps in range(usual, pace.steps - 1, -10)]
        choices += [(USUAL_PAIRS, pace.steps)]
        available_s = _SHARE_TO_PLAN_ON * (budget.left_s() - _LAST_MOMENTS_S)
        for pairs, steps in choices:
            if cost_s(evidence, budget, self.changes, pace._replace(steps=steps), pairs) <= available_s:
                break
        # If none fits, the last is tried, and stands if two pairs of it end in time.
        most_s = 3 * steps * step_s + pace.most_s
        tail_s = max(pace.least_s, _MIN_TAIL_S)
        return pairs, pace._replace(steps=steps, most_s=most_s, tail_s=tail_s, times_phases=False)
