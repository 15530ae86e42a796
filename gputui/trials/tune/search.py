"""The search: a baseline, what `auto` keeps and its proof, and then each candidate that a profile speaks for.

A scout is a trial that chooses its own speed-ups, weighs them and is profiled. The search starts no process
and reads no clock of its own, so it can be run on simulated trials.
"""

import itertools
from dataclasses import replace

from gputui.analysis.tuning.measurement import BASELINE, Measurement, SpeedUpSet, gain_of
from gputui.protocol.speedups import TRIED_BY_AUTO, SpeedUp, in_order
from gputui.protocol.trials import LONGEST_WEIGHING_S, Choosing, Pace
from gputui.trials.tune import candidates, proof
from gputui.trials.tune.budget import LAST_MOMENTS_S, Budget, Round, Rounds, TrialRequest
from gputui.trials.tune.candidates import CANDIDATES, Candidate
from gputui.trials.tune.faults import Blame, Fault, fault_of
from gputui.trials.tune.proof import Proof
from gputui.units import clock

_SET_UP_S, _STEPS_TO_CHOOSE = 100.0, 40
"""A scout's turn may take so long, and so many of the baseline's steps more."""
_AFTER_THE_WEIGHING_S, _STEPS_AFTER_THE_WEIGHING = 40.0, 12
"""A scout then needs so long for its timed steps and its profile, and makes so many plain steps."""
_LONG_PAUSES = 0.03
_FAR_SLOWER, _LONGEST_LOOK_S = 1.4, 90.0
_WAITS_FOR_DATA = 0.1
_MOST_FOR_THE_PROOF = 0.6
"""The share of the remaining time that a candidate leaves for it at most."""


class _StartAgain(Exception):
    """A speed-up has been blamed for a fault, and the search goes on without it."""


class SpeedSearch:
    def __init__(self, allowed: SpeedUpSet, budget: Budget, *, follows_the_profile: bool = True) -> None:
        self.allowed = allowed
        self.baseline: Measurement | None = None
        """The first."""
        self.best: Measurement | None = None
        """The fastest scout so far."""
        self.scouts: list[Measurement] = []
        """All that have run well."""
        self.proofs: list[Proof] = []
        self.blame = Blame()
        self.passed_over: dict[SpeedUp, str] = {}
        """The candidates that the profile or the budget has left untried, each with the reason."""
        self.failure: str | None = None
        """Why the command cannot be tuned."""
        self.was_cut = False
        """Whether the budget has cut a scout short, or kept one from starting or from being proved."""
        self._budget, self._follows_the_profile = budget, follows_the_profile
        self._draws = itertools.count()
        self._scouted: dict[tuple[SpeedUpSet, SpeedUpSet], Measurement] = {}
        self._proving: Proof | None = None
        self._has_looked_again = False
        self._look_s = min(max(budget.total_s / 20, 2), 15)
        """How long the first baseline looks for a slow start and for pauses."""
        self._weighing_s = min(budget.total_s / 10, LONGEST_WEIGHING_S)
        self._pace = Pace(steady_s=min(max(budget.total_s / 200, 0.5), 3), most_s=3 * self._look_s)

    @property
    def baselines(self) -> list[Measurement]:
        later = [trial for proof in self.proofs for trial in proof.baselines if trial is not self.baseline]
        return [self.baseline, *later] if self.baseline else []

    @property
    def why_not(self) -> dict[SpeedUp, str]:
        return self.baseline.choice.why_not if self.baseline else {}

    @property
    def proved(self) -> Proof | None:
        """The result so far. A later proof is of a set that its scout found faster."""
        blamed = self.blame.faults.keys()
        holding = [proof for proof in self.proofs if proof.holds and blamed.isdisjoint(proof.changes)]
        if len(holding) > 1 and _is_slower(holding[-1], than=holding[-2]):
            return holding[-2]
        return holding[-1] if holding and not self.failure else None

    def plan(self) -> Rounds[None]:
        yield from self._run_the_baseline(self._look_s)
        while self.baseline and not self.failure:
            try:
                yield from self._search()
            except _StartAgain:
                continue
            return

    def stop(self, measurements: list[Measurement]) -> None:
        """Takes what a round that was stopped has measured, in place of the plan."""
        if self._proving and not self._proving.fault:  # Otherwise the round held no pairs.
            self._proving.add(measurements)

    def _run_the_baseline(self, look_s: float) -> Rounds[None]:
        most_s = max(self._pace.most_s, 1.5 * look_s)
        pace = self._pace._replace(is_first=True, least_s=look_s, most_s=most_s, draw=next(self._draws))
        (first,) = yield Round("measuring the baseline", [TrialRequest(BASELINE, pace)])
        self.was_cut = first.was_cut
        if step := first.first_non_finite_step:
            self.failure = f"With no speed-up, its loss is not finite at step {step:,}."
        elif first.failure:
            self.failure = first.failure
        elif first.is_timed:
            self.baseline = first
            most_s = self._pace.most_s + (first.slow_steps + _STEPS_TO_CHOOSE) * first.step_ms / 1000
            self._pace = self._pace._replace(slow_steps=first.slow_steps, period=first.period, most_s=most_s)

    def _check_the_baseline(self, scout: Measurement) -> Rounds[None]:
        """If the scout's plain steps were far faster, it saw only a slow start, and has to look longer."""
        first, plain_ms = self.baseline, scout.choice.plain_ms
        if first and plain_ms and not self._has_looked_again and first.usual_ms > _FAR_SLOWER * plain_ms:
            self._has_looked_again, self.baseline = True, None
            yield from self._run_the_baseline(min(max(scout.turn_s, 2 * self._look_s), _LONGEST_LOOK_S))

    def _search(self) -> Rounds[None]:
        usable = self.allowed.difference(self.why_not, self.blame.faults)
        automatic, named = usable & TRIED_BY_AUTO, BASELINE
        self.best = None
        if automatic:
            self.best = yield from self._scout("trying the speed-ups of auto", automatic, named)
            if self.best is None:
                return
            yield from self._check_the_baseline(self.best)
            if self.baseline is None:
                return
            yield from self._prove(self.best, is_the_first=True)
        improvements = []
        for candidate in CANDIDATES:
            names = candidate.names & usable
            if (
                names
                and not self.failure
                and (scout := (yield from self._try(candidate, names, automatic, named)))
            ):
                improvements.append(scout)
                self.best, named = scout, scout.changes - TRIED_BY_AUTO
        if self.best and not self.failure:
            # A compiled set is slow to start, and may not fit where the one before it does.
            provable = [scout for scout in improvements if self._least_proof_s(scout) < self._budget.left_s()]
            chosen = provable[-1] if provable else self.best
            self.was_cut |= chosen is not self.best
            yield from self._prove(chosen, is_the_first=False)

    # Scouts

    def _try(
        self, candidate: Candidate, names: SpeedUpSet, automatic: SpeedUpSet, named: SpeedUpSet
    ) -> Rounds[Measurement | None]:
        """Gives its scout, if that is the fastest so far."""
        best = self.best or self.baseline
        assert best
        if self._follows_the_profile and (reason := candidates.why_it_cannot_gain(candidate, best)):
            self.passed_over |= dict.fromkeys(names, reason)
            return None
        scout = yield from self._scout(candidate.purpose, automatic, named | names)
        added = scout.changes & names if scout else BASELINE
        return scout if scout and added and candidates.gains(added, scout, best) else None

    def _scout(self, purpose: str, automatic: SpeedUpSet, named: SpeedUpSet) -> Rounds[Measurement | None]:
        """None if there is no time for it."""
        if known := self._scouted.get((automatic, named)):
            return known
        baseline, trusted = self.baseline, self.best.changes if self.best else BASELINE
        assert baseline
        has_pauses = (baseline.pause_ms or 0) > _LONG_PAUSES * baseline.step_ms
        rest_s = _AFTER_THE_WEIGHING_S + _STEPS_AFTER_THE_WEIGHING * baseline.step_ms / 1000
        within_s = None if named else max(self._budget.until_the_first_result_s() - rest_s, 0)
        weighs = in_order((automatic | named) - trusted)
        pace = proof.with_pauses(
            self._pace, baseline.first_pause if baseline.pause_ms else None, baseline.step_ms
        )
        pace = pace._replace(
            most_s=pace.most_s + _SET_UP_S,
            draw=next(self._draws),
            is_profiled=True,
            choosing=Choosing(in_order(automatic), weighs, has_pauses, within_s, self._weighing_s),
        )
        # By name, `channels_last` is on from the start, and `workers` also takes a stream.
        by_name = named | (trusted & {SpeedUp.CHANNELS_LAST})
        by_name |= automatic & {SpeedUp.WORKERS} if _waits_for_a_stream(baseline) else BASELINE
        expected_s = self._pace.steady_s + (self.best.set_up_s if self.best else 0)
        (scout,) = yield Round(purpose, [TrialRequest(by_name, pace)], self._for_the_proof_s(), expected_s)
        if scout.was_cut:
            self.was_cut = True
            if scout.cut_warming_s and SpeedUp.COMPILE in weighs:
                reason = (
                    f"it had not compiled after {clock(scout.cut_warming_s)}, which was all the time it had"
                )
                self.passed_over[SpeedUp.COMPILE] = reason
            return None
        if fault := fault_of(scout, [baseline]):
            self._blame(fault._replace(suspects=fault.suspects or automatic | named), trusted)
        if scout.changes and not scout.is_settled:
            scout = yield from self._finish(scout, pace, expected_s)
        self.scouts.append(scout)
        self._scouted[automatic, named] = scout
        return scout

    def _finish(self, scout: Measurement, pace: Pace, expected_s: float) -> Rounds[Measurement]:
        """Its script has ended while it was choosing. A fresh run times and profiles what it had by then."""
        request = TrialRequest(scout.changes, pace._replace(choosing=None))
        (trial,) = yield Round("profiling", [request], self._for_the_proof_s(), expected_s)
        if trial.profile is None or fault_of(trial, self.baselines):  # The proof will meet a fault too.
            return scout
        return replace(trial, chose=True, choice=scout.choice, start_s=scout.start_s)

    def _for_the_proof_s(self) -> float:
        """What a scout must leave of the budget."""
        if not (self.scouts and (model := self.best or self.baseline)):
            return LAST_MOMENTS_S
        return min(self._least_proof_s(model), _MOST_FOR_THE_PROOF * self._budget.left_s()) + LAST_MOMENTS_S

    def _least_proof_s(self, scout: Measurement) -> float:
        assert self.baseline
        return Proof(self.baseline, scout, self._pace, self._draws).plan(self._budget, within_s=0).cost_s

    # Proofs

    def _prove(self, scout: Measurement, *, is_the_first: bool) -> Rounds[None]:
        """If the first pair proves a gain by itself, more pairs are run only where they fit in time."""
        if not scout.changes:
            return
        assert self.baseline
        current = next((known for known in self.proofs if known.scout is scout), None)
        if current is None:
            self.proofs.append(current := Proof(self.baseline, scout, self._pace, self._draws))
        within_s = self._budget.until_the_first_result_s() if is_the_first else self._budget.left_s()
        plan = current.plan(self._budget, within_s)
        if current.has_run or (current.holds and plan.cost_s > within_s):
            return
        self._proving = current
        yield from current.run(self._budget, plan)
        self._proving = None
        if current.baseline_failure:
            self.failure = f"A longer run with no speed-up went wrong. {current.baseline_failure}"
        elif current.fault:
            self.proofs.remove(current)
            self._blame(current.fault, self.proved.changes if self.proved else BASELINE)

    def _blame(self, fault: Fault, trusted: SpeedUpSet) -> None:
        self.blame.add(fault, trusted)
        raise _StartAgain


def _waits_for_a_stream(baseline: Measurement) -> bool:
    has_a_stream = any(epoch for loader in baseline.loaders for epoch in loader.epochs)
    return has_a_stream and baseline.data_ms >= _WAITS_FOR_DATA * baseline.usual_ms


def _is_slower(proof: Proof, than: Proof) -> bool:
    """By the tuned trials of both, if there are several of each."""
    ours, theirs = proof.sides[1], than.sides[1]
    gains = [gain_of(trial, over=other) for trial in ours for other in theirs]
    return min(len(ours), len(theirs)) > 1 and max(gains) < 1
