"""The search: a baseline, bundles of speed-ups, each change left out in turn, and then the proof.

It starts no process and reads no clock of its own, so it can be run on simulated trials.
"""

import itertools

from gputui.analysis.tuning.measurement import BASELINE, Measurement, SpeedUpSet
from gputui.protocol.speedups import SpeedUp, listed
from gputui.protocol.trials import Pace
from gputui.trials.tune import candidates, proof
from gputui.trials.tune.budget import Budget, Round, Rounds, TrialRequest
from gputui.trials.tune.evidence import Evidence, Fault
from gputui.trials.tune.proof import Proof
from gputui.trials.tune.pruning import Pruning

_MIN_STEPS = 60
_MAX_FOR_THE_PROOF = 0.45
"""The share of the budget that the search leaves for it at most."""
_MAX_FOR_PRUNING = 0.4
"""The same, of the search's time."""
_SUSPECTS_OF_A_LOSS = (
    "bf16 tf32 cuda_graphs compile replay workers cache_data attention fused_optimizer channels_last "
    "cudnn_benchmark no_checkpointing"
)
_SUSPECTS_OF_A_CRASH = (
    "cuda_graphs compile replay no_checkpointing bf16 channels_last workers cache_data attention "
    "cudnn_benchmark fused_optimizer tf32"
)
"""If the proof's longer runs go wrong, the first of these that is in the set is dropped."""


class SpeedSearch:
    def __init__(self, allowed: SpeedUpSet, budget: Budget) -> None:
        self.allowed = allowed
        self.evidence = Evidence()
        self.pruning: Pruning | None = None
        self.proof: Proof | None = None
        self.failure: str | None = None
        """Why the command cannot be tuned."""
        self.cleared: set[SpeedUp] = set()
        """Those that were dropped on a suspicion, after which the proof went wrong all the same."""
        self._suspect: SpeedUp | None = None
        self._budget = budget
        self._draws = itertools.count()
        budget_s = budget.total_s
        self._pace = Pace(_MIN_STEPS, min(max(budget_s / 200, 0.5), 2), min(max(budget_s / 40, 3), 15))

    @property
    def why_not(self) -> dict[str, str]:
        return self.evidence.baselines[0].why_not if self.evidence.baselines else {}

    @property
    def was_cut_short(self) -> bool:
        """Whether the budget or the user has cut a trial of the search, or left the proof with too few."""
        is_in_doubt = any(fault.outcome == "not_tried" for fault in self.evidence.blamed.values())
        is_unproved = self.proof is not None and self.proof.was_cut and not self.proof.holds
        return bool(self.evidence.cut) or is_in_doubt or is_unproved

    @property
    def best(self) -> SpeedUpSet:
        """The set that it would go on to prove."""
        if not self.evidence.baselines:
            return BASELINE
        if self.pruning and not self.pruning.kept & self.evidence.culprits:
            kept = self.pruning.kept
            return kept if kept in self.evidence.healthy else self.evidence.fastest()
        return self.evidence.fastest()

    def plan(self) -> Rounds[None]:
        yield from self._run_the_baseline()
        usable = frozenset(name for name in self.allowed if name not in self.why_not)
        if not (self.evidence.baselines and usable):
            return
        while True:
            yield from self._explore(usable)
            yield from self._prune()
            if self.pruning and self.pruning.kept in self.evidence.trials.keys() - self.evidence.healthy:
                continue  # It has gone wrong since it was chosen.
            if not self.best:
                return
            self.proof = Proof(self.best, self._draws)
            yield from self.proof.run(self.evidence, self._budget, self._pace)
            if self.proof.baseline_failure:
                self.failure = f"A longer run with no speed-up went wrong. {self.proof.baseline_failure}"
            if self.failure or not self.proof.fault:
                return
            self._blame(self.proof.changes, self.proof.fault)

    def stop(self, measurements: list[Measurement]) -> None:
        """Takes what a round that was stopped has measured, in place of the plan."""
        if self.proof is None:
            self.evidence.add(measurements)
        else:
            self.proof.stop(measurements, self.evidence)

    def _run_the_baseline(self) -> Rounds[None]:
        """It runs alone, and sets the length of the search's other trials."""
        pace = self._pace._replace(is_first=True, draw=next(self._draws))
        (first,) = yield Round("measuring the baseline", [TrialRequest(BASELINE, pace)], ends_with_s=2)
        self.evidence.add([first])
        if step := first.first_non_finite_step:
            self.failure = f"With no speed-up, its loss is not finite at step {step:,}."
        elif first.failure:
            self.failure = first.failure
        elif first.is_timed:
            steps = len(first.losses)
            self._pace = self._pace._replace(steps=steps, most_s=2 * steps * first.step_ms / 1000 + 2)

    def _explore(self, usable: SpeedUpSet) -> Rounds[None]:
        evidence, budget = self.evidence, self._budget
        while sets := candidates.next_sets(evidence, usable, budget.concurrency):
            # Two runs of the baseline are the fewest that show its noise.
            wanted = 3 if budget.concurrency > len(sets) + 1 else 2
            sets = [BASELINE] * max(wanted - len(evidence.baselines), 0) + sets
            for_proof_s = self._for_the_proof_s()
            one_look_s = budget.cost_s(evidence.baselines, [self._timed_s] * len(usable))
            for_pruning_s = min(one_look_s, _MAX_FOR_PRUNING * (budget.total_s - for_proof_s))
            ends_with_s = for_proof_s + (for_pruning_s if len(evidence.fastest()) > 1 else 0)
            measurements = yield from self._measure("searching", sets, ends_with_s)
            if any(trial.was_cut for trial in measurements):
                candidates.find_culprits(evidence)
                return

    def _prune(self) -> Rounds[None]:
        def measure(sets: list[SpeedUpSet]) -> Rounds[list[Measurement]]:
            return self._measure("leaving each change out", sets, self._for_the_proof_s())

        self.pruning = Pruning(self.evidence, measure, self.evidence.fastest())
        yield from self.pruning.run()
        candidates.find_culprits(self.evidence)
        if self.evidence.gain(self.best) < 1:
            self.pruning.kept = BASELINE

    def _measure(self, purpose: str, sets: list[SpeedUpSet], ends_with_s: float) -> Rounds[list[Measurement]]:
        measurements = yield from self._run(purpose, sets, ends_with_s)
        if in_doubt := self.evidence.in_doubt:
            yield from self._run("repeating a run whose loss strayed", in_doubt, ends_with_s)
        return measurements

    def _run(self, purpose: str, sets: list[SpeedUpSet], ends_with_s: float) -> Rounds[list[Measurement]]:
        requests = [TrialRequest(changes, self._pace._replace(draw=next(self._draws))) for changes in sets]
        measurements = yield Round(purpose, requests, ends_with_s, self._timed_s)
        self.evidence.add(measurements)
        return measurements

    @property
    def _timed_s(self) -> float:
        return max(
            self._pace.steps * self.evidence.step_ms(self.evidence.fastest()) / 1000, self._pace.least_s
        )

    def _for_the_proof_s(self) -> float:
        fastest = self.evidence.fastest()
        pace = self._pace._replace(steps=max(proof.USUAL_STEPS, self._pace.steps))
        cost_s = proof.cost_s(self.evidence, self._budget, fastest, pace, proof.USUAL_PAIRS)
        return min(1.25 * cost_s, _MAX_FOR_THE_PROOF * self._budget.total_s)

    def _blame(self, changes: SpeedUpSet, fault: Fault) -> None:
        usual = _SUSPECTS_OF_A_CRASH if fault.outcome == "failed" else _SUSPECTS_OF_A_LOSS
        culprit = fault.culprit or next(name for name in map(SpeedUp.named, usual.split()) if name in changes)
        if self._suspect:  # Dropping that one has not helped.
            self.cleared.add(self._suspect)
        self._suspect = None if fault.culprit else culprit
        if len(changes) > 1 and not fault.culprit:
            fault = fault._replace(reason=f"the likeliest cause in {listed(changes)}: {fault.reason}")
        self.evidence.blamed[culprit] = fault
        self.pruning = self.proof = None
