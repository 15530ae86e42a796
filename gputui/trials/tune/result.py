"""The result of `tune`, as --json prints it. Its keys are a contract: add to them, rename nothing."""

import math
import shlex
import statistics
from typing import Literal

from msgspec import Struct

from gputui.analysis.tuning.measurement import BASELINE, Measurement, SpeedUpSet
from gputui.config.secrets import masked
from gputui.events import FORMAT
from gputui.protocol.speedups import ENGINES, LOWER_PRECISION, SpeedUp, in_order, listed
from gputui.trials.tune import candidates
from gputui.trials.tune.evidence import SMALLEST_GAIN, Evidence, steps_compared
from gputui.trials.tune.search import SpeedSearch
from gputui.units import clock, percent

TriedOutcome = Literal["kept", "no_gain", "changes_results", "failed", "not_applicable", "not_tried"]
_TOO_WIDE_TO_QUOTE = 100
"""For an interval's upper end over its lower one."""
_CONFIDENCE_WITH_NO_PROOF = 0.95


class Tried(Struct, frozen=True):
    name: str
    outcome: TriedOutcome
    speedup: float | None
    """What it added to the nearest set that was tried without it."""
    reason: str


class TrialSummary(Struct, frozen=True):
    speedups: list[str]
    step_ms: float | None
    steps: int
    failure: str | None

    @classmethod
    def of(cls, trial: Measurement) -> "TrialSummary":
        names = [str(name) for name in in_order(trial.changes)]
        return cls(names, trial.step_ms or None, len(trial.losses), trial.failure)


class TuneResult(Struct, kw_only=True):
    format: int = FORMAT
    speedups: list[str] = []
    speedup: float = 1
    interval: tuple[float, float] | None = None
    baseline_step_ms: float | None = None
    tuned_step_ms: float | None = None
    tried: list[Tried] = []
    lower_precision: list[str] = []
    """The speed-ups that apply and could gain more, but were not tried as they change the maths."""
    command: str | None = None
    code: str = ""
    """The lines that apply the speed-ups from the top of the script."""
    confirmed: bool = False
    """Whether the proof has held. If the search was stopped before that, its best set is not confirmed."""
    pairs: int = 0
    steps_compared: int = 0
    epoch_ends_timed: bool | None = None
    """Whether the step times have the ends of epochs in them. None for a script with no DataLoader."""
    startup_s: float | None = None
    """What the speed-ups add to each start, now that torch has cached what it compiled.

    Trials that start side by side slow each other, so it errs high.
    """
    first_startup_s: float | None = None
    """The most that they added in any trial. It is what a machine with an empty cache would take."""
    pays_after_steps: int | None = None
    baseline_peak_mem_gb: float | None = None
    tuned_peak_mem_gb: float | None = None
    stopped: bool = False
    out_of_time: bool = False
    """Whether the budget ended before the search did."""
    failure: str | None = None
    """Why the command could not be tuned."""
    trials: list[TrialSummary] = []
    """All that ran to an end, in that order."""
    duration_s: float = 0


def result_of(search: SpeedSearch, command: list[str], *, stopped: bool) -> TuneResult:
    out_of_time = search.was_cut_short and not stopped
    result = TuneResult(stopped=stopped, out_of_time=out_of_time, failure=search.failure)
    evidence, proof, kept = search.evidence, search.proof, BASELINE
    if proof and proof.holds and (ratio := proof.ratio):
        kept = proof.changes
        result.confirmed = True
        result.interval = ratio.interval
        result.pairs = len(proof.trials)
        _add_figures(result, evidence, proof.baselines, proof.trials)
    elif stopped and not (proof and (proof.is_over or proof.fault)) and _looks_faster(evidence, search.best):
        kept, trials = search.best, evidence.trials[search.best]
        _add_figures(result, evidence, evidence.baselines, trials)
    elif evidence.baselines:
        result.baseline_step_ms = result.tuned_step_ms = evidence.step_ms(BASELINE)
        result.baseline_peak_mem_gb = result.tuned_peak_mem_gb = _peak_gb(evidence.baselines)
    if kept:
        result.speedups = [str(name) for name in in_order(kept)]
        result.command = shlex.join(["gputui", "run", "--speedups", listed(kept), "--", *masked(command)])
        result.code = code_for(result.speedups)
    result.tried = [_row(search, name, kept, result) for name in SpeedUp]
    if evidence.baselines and not (search.failure or candidates.only_waits_for_data(evidence)):
        left_out = in_order(LOWER_PRECISION - search.allowed)
        result.lower_precision = [str(name) for name in left_out if name not in search.why_not]
    return result


def code_for(names: list[str]) -> str:
    arguments = ", ".join(f'"{name}"' for name in names)
    return f"import gputui\ngputui.speed_up({arguments})"


def _looks_faster(evidence: Evidence, changes: SpeedUpSet) -> bool:
    if not changes or evidence.faults_of_runs(changes):
        return False
    runs = len(evidence.baselines), len(evidence.trials[changes])
    return evidence.is_beyond_noise(evidence.gain(changes), runs, _CONFIDENCE_WITH_NO_PROOF)


def _add_figures(
    result: TuneResult, evidence: Evidence, baselines: list[Measurement], trials: list[Measurement]
) -> None:
    before_ms, after_ms = (
        statistics.geometric_mean(trial.step_ms for trial in side) for side in (baselines, trials)
    )
    result.baseline_step_ms = before_ms
    result.tuned_step_ms = after_ms
    result.speedup = before_ms / after_ms
    result.baseline_peak_mem_gb = _peak_gb(baselines)
    result.tuned_peak_mem_gb = _peak_gb(trials)
    usual_s = statistics.median(trial.one_off_s for trial in baselines)
    result.startup_s = max(statistics.median(trial.one_off_s for trial in trials) - usual_s, 0)
    changes = trials[0].changes
    # Another set may have been the first to compile this model.
    alike = [
        trial
        for other in evidence.healthy
        if other & ENGINES == changes & ENGINES
        for trial in evidence.trials[other]
    ]
    slowest_s = max(trial.one_off_s for trial in alike) if changes & ENGINES else 0
    result.first_startup_s = max(slowest_s - usual_s, result.startup_s)
    result.pays_after_steps = math.ceil(1000 * result.startup_s / (before_ms - after_ms))
    result.steps_compared = steps_compared(baselines, trials)
    result.epoch_ends_timed = trials[-1].has_whole_epochs if trials[-1].loaders else None


def _peak_gb(trials: list[Measurement]) -> float | None:
    return max((trial.peak_gb for trial in trials if trial.peak_gb), default=None)


def _row(search: SpeedSearch, name: SpeedUp, kept: SpeedUpSet, result: TuneResult) -> Tried:
    evidence = search.evidence

    def not_tried(reason: str, gain: float | None = None) -> Tried:
        return Tried(name, "not_tried", gain, reason)

    if name not in search.allowed:
        needs_the_option = "it changes the maths, so it takes --lower-precision"
        return not_tried(needs_the_option if name in LOWER_PRECISION else "--only leaves it out")
    if reason := search.why_not.get(name):
        return Tried(name, "not_applicable", None, reason)
    if name in search.cleared:
        return not_tried("it was dropped on a suspicion, but the fault came again without it")
    if fault := evidence.blamed.get(name):
        return Tried(name, fault.outcome, None, fault.reason)
    gain, together_with = (result.speedup, BASELINE) if kept == {name} else _added_by(search, name)
    if name in kept:
        is_untested = len(kept) > 1 and not (search.pruning and name in search.pruning.needed)
        reason = "there was no time to be sure that it adds to the others" if is_untested else name.summary
        return Tried(name, "kept", None if together_with else gain, reason)
    if not any(name in changes for changes in evidence.healthy):
        return not_tried(_why_no_healthy_trial(evidence, name, result))
    proof = search.proof
    if proof and name in proof.changes and not kept:
        if not (proof.is_over and proof.ratio and proof.ratio.interval):
            return not_tried(f"{_why_it_ended(result)} before a gain was proved", gain)
        low, high = (f"{end:.2f}" for end in proof.ratio.interval)
        proved = listed(proof.changes) if len(proof.changes) > 1 else "it"
        gain = proof.ratio.value if len(proof.changes) == 1 else gain
        message = f"{proved} gave {low} to {high} times in fresh runs"
        if proof.ratio.interval[1] > _TOO_WIDE_TO_QUOTE * proof.ratio.interval[0]:
            message = f"{proved} gave very different gains in fresh runs"
        if proof.was_cut:
            return not_tried(f"{message}, and the budget ended before more were made", gain)
        return Tried(name, "no_gain", gain, message)
    if name in (SpeedUp.COMPILE, SpeedUp.REPLAY) and SpeedUp.CUDA_GRAPHS in kept:
        return Tried(name, "no_gain", gain, "cuda_graphs includes it, and is faster")
    is_slower = gain is not None and gain < 1 / SMALLEST_GAIN
    reason = "it was slower" if is_slower else "no clear gain"
    if together_with:
        reason += f", tried together with {listed(together_with)}"
    return Tried(name, "no_gain", gain, reason)


def _why_no_healthy_trial(evidence: Evidence, name: SpeedUp, result: TuneResult) -> str:
    for changes, fault in evidence.faults.items():
        if name in changes and not changes & evidence.culprits:
            return f"{_why_it_ended(result)} after {listed(changes)} went wrong: {fault.reason}"
    if name in ENGINES and evidence.baselines and candidates.only_waits_for_data(evidence):
        share = percent(100 * evidence.trials[evidence.fastest()][0].data_share)
        return f"it waits for data {share} of the time, whatever the model does"
    if not (result.out_of_time or result.stopped or result.failure):
        return "it was only in sets that went wrong for another reason"
    warming_s = max((trial.cut_warming_s for trial in evidence.cut if name in trial.changes), default=0)
    if name in ENGINES and warming_s and result.out_of_time:
        return f"it had not compiled after {clock(warming_s)}, which was all the time it had"
    return f"{_why_it_ended(result)} first"


def _why_it_ended(result: TuneResult) -> str:
    if result.failure:
        return "the baseline went wrong"
    return "it was stopped" if result.stopped else "the budget ended"


def _added_by(search: SpeedSearch, name: SpeedUp) -> tuple[float | None, SpeedUpSet]:
    """Its gain, and the changes that it was never tried apart from, which have a part in that."""
    evidence, best = search.evidence, search.best
    if search.pruning and (gains := search.pruning.gains.get(name)):
        return statistics.geometric_mean(gains), BASELINE
    having = [changes for changes in evidence.healthy if name in changes]
    pairs = [
        (with_it, other) for with_it in having for other in evidence.healthy if other <= with_it - {name}
    ]
    if not pairs:
        return None, BASELINE
    with_it, other = min(pairs, key=lambda pair: (len(pair[0] - pair[1]), len(pair[0] ^ best)))
    return evidence.gain(with_it, other), with_it - other - {name}
