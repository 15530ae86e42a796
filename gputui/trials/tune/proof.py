"""Confirming a set of speed-ups against the baseline, in fresh runs that take turns.

Speed-ups that were compared exactly with the plain job have only their time to prove. For the others, which
change its precision or its random draws, the curves of the losses are compared too.
"""

import itertools
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from gputui.analysis.compare.statistics import Ratio, ratio
from gputui.analysis.tuning import loss_agreement
from gputui.analysis.tuning.measurement import BASELINE, Measurement, comparable_ms, gain_of
from gputui.protocol.speedups import LOWER_PRECISION
from gputui.protocol.trials import Pace
from gputui.trials.tune.budget import LAST_MOMENTS_S, Budget, Round, Rounds, TrialRequest
from gputui.trials.tune.candidates import SMALLEST_GAIN
from gputui.trials.tune.faults import Fault, fault_of

USUAL_PAIRS = 3
_PAIRS_FOR_LOSSES, _PAIRS_FOR_A_SMALL_GAIN = 4, 5
_CLEAR_GAIN, _WORTH_MORE_PAIRS = 1.3, 1.08
_LAUNCH_BOUND_SPREAD = 0.15
"""Equal runs differ by up to so much. It is assumed where there are too few to tell."""
_COSTLY_PAIR_S = 40.0
_STEPS_TO_COMPARE = (300, 200, 150, 100, 70, 50, 30)
_LONG_STEPS, _LONG_RUN_S = 1000, 8.0
"""Short steps are compared for longer: so many, if the baseline makes them in so long."""
_EXTRA_BASELINES, _MAX_EXTRA_ROUNDS = 4, 5
_FOR_TWO_PAUSES_S, _FOR_ONE_PAUSE_S = 12.0, 30.0
_SHARE_TO_PLAN_ON = 0.85
_CACHED_SHARE = 0.5
"""At most about this much of the time to compile is left once the kernels are cached."""


class Plan(NamedTuple):
    pairs: int
    """Of new runs."""
    steps: int
    """Those whose losses are compared."""
    cost_s: float


def with_pauses(pace: Pace, first_pause: int | None, step_ms: float) -> Pace:
    """A pace that takes a trial with such steps through the job's pauses, if they come soon enough."""
    if first_pause is None or (until_s := first_pause * step_ms / 1000) > _FOR_ONE_PAUSE_S:
        return pace
    pauses = 2 if 2 * until_s <= _FOR_TWO_PAUSES_S else 1
    return pace._replace(pauses=pauses, steps=max(pace.steps, pauses * first_pause + 2))


class Proof:
    def __init__(self, baseline: Measurement, scout: Measurement, pace: Pace, draws: Iterator[int]) -> None:
        """The `scout` has chosen the speed-ups. It and the first baseline are the first pair."""
        self.scout, self.changes = scout, scout.changes
        self.inexact = self.changes & (LOWER_PRECISION | frozenset(scout.choice.inexact))
        self.baselines: list[Measurement] = []
        self.trials: list[Measurement] = []
        self.fault: Fault | None = None
        self.baseline_failure: str | None = None
        self.has_run = self.was_cut = False
        self._first_baseline, self._pace, self._draws = baseline, pace, draws
        self._judged: tuple[list[Measurement], list[Measurement]] = ([], [])
        """The pairs that the gain is taken from. A look at each new pair would let luck in."""
        self._has_a_first_pair = scout.is_settled and not self.inexact
        if self._has_a_first_pair:
            self._judged = [baseline], [scout]

    @property
    def sides(self) -> tuple[list[Measurement], list[Measurement]]:
        """The baselines and the trials that the result rests on."""
        return self._judged

    @property
    def step_ms(self) -> tuple[list[float], list[float]]:
        baselines, trials = self._judged
        return comparable_ms(baselines, trials), comparable_ms(trials, baselines)

    @property
    def ratio(self) -> Ratio | None:
        pairs = len(self._judged[0])
        if not pairs or self.fault or self.baseline_failure:
            return None
        found = ratio(*([1 / ms for ms in side] for side in self.step_ms))
        if pairs >= USUAL_PAIRS:
            return found
        spreads = [statistics.stdev(map(math.log, side)) for side in self.step_ms if len(side) > 1]
        factor = math.exp(1.96 * max([_LAUNCH_BOUND_SPREAD, *spreads]) * math.sqrt(2 / pairs))
        return Ratio(found.value, (found.value / factor, found.value * factor))

    @property
    def holds(self) -> bool:
        found = self.ratio
        return found is not None and found.outcome == "faster" and found.value >= SMALLEST_GAIN

    @property
    def steps_compared(self) -> int:
        losses = ([trial.losses for trial in side] for side in self._judged)
        return loss_agreement.steps_in_common(*losses) if self.inexact else 0

    # Planning

    def plan(self, budget: Budget, within_s: float) -> Plan:
        """The most that fits, or the least that will do. Length comes first: it shows a late divergence."""
        is_clear = gain_of(self.scout, over=self._first_baseline) >= _CLEAR_GAIN
        most_pairs = _PAIRS_FOR_LOSSES if self.inexact else USUAL_PAIRS
        counts = range(most_pairs if is_clear else _PAIRS_FOR_A_SMALL_GAIN, USUAL_PAIRS - 1, -1)
        lengths = [0]
        if self.inexact:
            long = min(_LONG_STEPS, int(1000 * _LONG_RUN_S / self._first_baseline.step_ms))
            lengths = [max(long, _STEPS_TO_COMPARE[0]), *_STEPS_TO_COMPARE]
        for steps, pairs in itertools.product(lengths, counts):
            pairs -= self._reuses_the_first_pair(budget)
            plan = Plan(pairs, steps, self._cost_s(budget, pairs, steps))
            if plan.cost_s <= _SHARE_TO_PLAN_ON * (within_s - LAST_MOMENTS_S):
                break
        return plan

    def _reuses_the_first_pair(self, budget: Budget) -> bool:
        """The first baseline is watched more closely, which only matters for a short step."""
        return self._has_a_first_pair and self._cost_s(budget, 1, 0) > _COSTLY_PAIR_S

    def _cost_s(self, budget: Budget, pairs: int, steps: int) -> float:
        usual_s = self._first_baseline.start_s
        start_s = usual_s + _CACHED_SHARE * max(self.scout.start_s - usual_s, 0)
        return budget.cost_s(start_s, [self._turn_s(side, steps) for side in self._models] * pairs)

    @property
    def _models(self) -> tuple[Measurement, Measurement]:
        return self._first_baseline, self.scout

    def _turn_s(self, model: Measurement, steps: int) -> float:
        pace, step_s = self._pace_for(model, steps), model.step_ms / 1000
        timed_s = pace.slow_steps * step_s + max(1.5 * pace.steady_s, 6 * step_s)
        return (model.set_up_s if model.changes else 0) + max(pace.steps * step_s, timed_s)

    def _pace_for(self, model: Measurement, steps: int) -> Pace:
        """For a trial like this one."""
        pauses = [side.first_pause for side in self._models if side.first_pause and side.pause_ms != 0]
        pace = with_pauses(self._pace._replace(steps=steps), min(pauses, default=None), model.step_ms)
        return pace._replace(most_s=pace.most_s + 2 * (model.set_up_s + pace.steps * model.step_ms / 1000))

    # Running

    def run(self, budget: Budget, plan: Plan) -> Rounds[None]:
        """The number of pairs is set beforehand, and doubled at most once."""
        if self._reuses_the_first_pair(budget):
            self._add_the_first_pair()
        for _ in range(2):
            yield from self._run_pairs(budget, plan)
            if self.was_cut and len(self.trials) < USUAL_PAIRS and self._has_a_first_pair:
                self._add_the_first_pair()
            if self.inexact and len(self.trials) > 1 and not self.fault:
                yield from self._compare_the_losses(budget, plan)
            if len(self.trials) > max(len(self._judged[0]), bool(self.inexact)):
                self._judged = list(self.baselines), list(self.trials)
            found = self.ratio
            if not (found and found.outcome == "unclear" and found.value > _WORTH_MORE_PAIRS) or self.was_cut:
                break
        self.has_run = True

    def _add_the_first_pair(self) -> None:
        if all(trial is not self.scout for trial in self.trials):
            self.baselines.insert(0, self._first_baseline)
            self.trials.insert(0, self.scout)

    def _run_pairs(self, budget: Budget, plan: Plan) -> Rounds[None]:
        turn_s, pairs = statistics.fmean(self._turn_s(side, plan.steps) for side in self._models), plan.pairs
        while pairs and not (self.fault or self.baseline_failure or self.was_cut):
            count = min(max(budget.concurrency // 2, 1), pairs)
            requests = []
            for number in range(len(self.trials), len(self.trials) + count):
                draw = next(self._draws)
                # Every other pair runs backwards, so that drift favours neither side.
                for model in reversed(self._models) if number % 2 else self._models:
                    pace = self._pace_for(model, plan.steps)._replace(draw=draw)
                    requests.append(TrialRequest(model.changes, pace))
            pairs -= count
            self.add((yield Round("proving", requests, expected_s=turn_s)))

    def add(self, measurements: list[Measurement]) -> None:
        for pair in zip(measurements[::2], measurements[1::2], strict=True):
            baseline, trial = sorted(pair, key=lambda trial: len(trial.changes))
            if step := baseline.first_non_finite_step:
                self.baseline_failure = f"Its loss is not finite at step {step:,}."
            elif baseline.failure:
                self.baseline_failure = baseline.failure
            elif not trial.was_cut and (fault := fault_of(trial, [self._first_baseline, *self.baselines])):
                self.fault = self.fault or fault
            elif baseline.was_cut or trial.was_cut:
                self.was_cut = True
            else:
                self.baselines.append(baseline)
                self.trials.append(trial)
                self._withdraw_if_contradicted()

    def _withdraw_if_contradicted(self) -> None:
        """The first pair may have missed an evaluation. A later one outside its interval takes its place."""
        claimed, gain = self.ratio, gain_of(self.trials[-1], over=self.baselines[-1])
        is_the_first_pairs = len(self._judged[1]) == 1 and self._judged[1][0] is self.scout
        if is_the_first_pairs and claimed and claimed.interval and gain < claimed.interval[0]:
            self._judged = self.baselines[-1:], self.trials[-1:]

    def has_strayed(self) -> bool:
        """Whether a single run's loss is plainly off, for all that is known so far."""
        return bool(self.inexact) and any(self._strays(trial) for trial in self.trials)

    # The losses

    def _disagreement(
        self, baselines: list[Measurement], trials: list[Measurement], *, screening: bool = False
    ) -> Fault | None:
        ours, theirs = [baseline.losses for baseline in baselines], [trial.losses for trial in trials]
        found = loss_agreement.disagreement(ours, theirs, screening=screening)
        return found and Fault("changes_results", found.message, self.inexact, found.may_be_chance)

    def _strays(self, trial: Measurement) -> bool:
        return (
            self._disagreement([*self.baselines, self._first_baseline], [trial], screening=True) is not None
        )

    def _compare_the_losses(self, budget: Budget, plan: Plan) -> Rounds[None]:
        """If a script's loss jumps now and then, a few baselines may have missed that. So more are run."""
        baselines = list(self.baselines)
        self.fault = self._disagreement(baselines, self.trials)
        if not (self.fault and self.fault.may_be_chance) or all(map(self._strays, self.trials)):
            return
        pace, turn_s = self._pace._replace(steady_s=0), plan.steps * self._first_baseline.step_ms / 1000
        pace = pace._replace(steps=plan.steps, most_s=pace.most_s + 2 * turn_s)
        for _ in range(_MAX_EXTRA_ROUNDS):
            paces = [pace._replace(draw=next(self._draws)) for _ in range(_EXTRA_BASELINES)]
            requests = [TrialRequest(BASELINE, drawn) for drawn in paces]
            runs = yield Round("measuring the loss's noise", requests, expected_s=turn_s)
            baselines += [run for run in runs if run.is_timed and run.first_non_finite_step is None]
            self.fault = self._disagreement(baselines, self.trials)
            # If the fault is real, the other speed-ups need a proof of their own.
            if self.fault is None or budget.left_s() < 2 * plan.cost_s:
                break
        # Against fewer baselines, one stray is too often chance to be called harm.
        has_made_all = len(baselines) - len(self.baselines) == _EXTRA_BASELINES * _MAX_EXTRA_ROUNDS
        rests = itertools.combinations(self.trials, len(self.trials) - 1)
        if (
            self.fault
            and not has_made_all
            and not all(self._disagreement(baselines, list(rest)) for rest in rests)
        ):
            doubt = "there was no time to see whether the baseline's strays as far"
            self.fault = Fault("not_tried", f"in one run, {self.fault.reason}; {doubt}", self.inexact)
