"""The result of `tune`, as --json prints it. Its keys are a contract: add to them, rename nothing."""

import math
import shlex
import statistics
from typing import Literal

from msgspec import Struct

from gputui.analysis.tuning.limit import SpeedLimit, limit_of
from gputui.analysis.tuning.measurement import BASELINE, Measurement, SpeedUpSet, comparable_ms, gain_of
from gputui.config.secrets import masked
from gputui.events import FORMAT
from gputui.protocol.speedups import LOWER_PRECISION, TRIED_BY_AUTO, SpeedUp, in_order, listed
from gputui.trials.tune.candidates import CANDIDATES, why_data_hides_a_gain, why_it_cannot_gain
from gputui.trials.tune.proof import Proof
from gputui.trials.tune.search import SpeedSearch

TriedOutcome = Literal["kept", "no_gain", "changes_results", "failed", "not_applicable", "not_tried"]
_TOO_WIDE_TO_QUOTE = 100
"""For an interval's upper end over its lower one."""
_GAIN_WITH_NO_PROOF = 1.2
LEFT_OUT = "--only leaves it out"
TOO_FEW_RUNS = "the budget ended before more were made"


class Tried(Struct, frozen=True):
    name: str
    outcome: TriedOutcome
    speedup: float | None
    """What it adds to the others, where there was time to weigh it."""
    reason: str


class TrialSummary(Struct, frozen=True):
    speedups: list[str]
    step_ms: float | None
    steps: int
    failure: str | None
    chose: bool = False
    """Whether it chose these speed-ups itself."""

    @classmethod
    def of(cls, trial: Measurement) -> "TrialSummary":
        names = [str(name) for name in in_order(trial.changes)]
        return cls(names, trial.step_ms or None, len(trial.losses), trial.failure, trial.chose)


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
    """By their losses. 0 where all that was kept has been compared exactly."""
    epoch_ends_timed: bool | None = None
    """Whether the step times have evaluations and the ends of epochs in them. None if it may have neither."""
    baseline_avoids_cudnn: bool = False
    """Whether the baseline ran without cuDNN's attention, which is slow on each length that is new to it."""
    limit: SpeedLimit | None = None
    startup_s: float | None = None
    """What the speed-ups add to each start, now that torch has cached what it compiled.

    Trials that start side by side slow each other, so it errs high.
    """
    first_startup_s: float | None = None
    """The same, the first time that it compiles."""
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
    first_result_s: float | None = None
    """When a gain was first proved."""


def result_of(search: SpeedSearch, command: list[str], *, stopped: bool) -> TuneResult:
    proved, best, baseline = search.proved, search.best, search.baseline
    result = TuneResult(
        stopped=stopped, out_of_time=_is_out_of_time(search) and not stopped, failure=search.failure
    )
    scout = None
    if proved and (ratio := proved.ratio):
        scout = proved.scout
        result.confirmed, result.interval, result.pairs = True, ratio.interval, len(proved.sides[0])
        result.steps_compared = proved.steps_compared
        _add_figures(result, scout, *proved.sides)
    elif stopped and best and baseline and _looks_faster(search, best, baseline):
        scout = best
        _add_figures(result, scout, [baseline], [best])
    elif baseline:
        step_ms = statistics.geometric_mean(comparable_ms(search.baselines, search.scouts))
        result.baseline_step_ms = result.tuned_step_ms = step_ms
        result.baseline_peak_mem_gb = result.tuned_peak_mem_gb = baseline.peak_gb
    if scout:
        result.speedups = [str(name) for name in in_order(scout.changes)]
        result.command = shlex.join(
            ["gputui", "run", "--speedups", listed(scout.changes), "--", *masked(command)]
        )
        result.code = code_for(result.speedups)
    profiled = scout or next(iter(search.scouts), None)
    result.limit = limit_of(profiled) if profiled and not search.failure else None
    result.tried = [_row(search, name, result) for name in SpeedUp]
    if baseline and not search.failure and not why_it_cannot_gain(CANDIDATES[0], best or baseline):
        left_out = in_order(LOWER_PRECISION - search.allowed)
        result.lower_precision = [str(name) for name in left_out if name not in search.why_not]
    return result


def code_for(names: list[str]) -> str:
    arguments = ", ".join(f'"{name}"' for name in names)
    return f"import gputui\ngputui.speed_up({arguments})"


def _is_out_of_time(search: SpeedSearch) -> bool:
    is_in_doubt = any(fault.outcome == "not_tried" for fault in search.blame.faults.values())
    return search.was_cut or is_in_doubt or any(proof.was_cut and not proof.holds for proof in search.proofs)


def _looks_faster(search: SpeedSearch, scout: Measurement, baseline: Measurement) -> bool:
    proofs = [proof for proof in search.proofs if proof.scout is scout]
    is_in_doubt = any(proof.has_run or proof.fault or proof.has_strayed() for proof in proofs)
    return bool(scout.changes) and not is_in_doubt and gain_of(scout, over=baseline) >= _GAIN_WITH_NO_PROOF


def _add_figures(
    result: TuneResult, scout: Measurement, baselines: list[Measurement], trials: list[Measurement]
) -> None:
    before_ms = statistics.geometric_mean(comparable_ms(baselines, trials))
    after_ms = statistics.geometric_mean(comparable_ms(trials, baselines))
    result.baseline_step_ms, result.tuned_step_ms, result.speedup = before_ms, after_ms, before_ms / after_ms
    result.baseline_peak_mem_gb, result.tuned_peak_mem_gb = _peak_gb(baselines), _peak_gb(trials)
    usual_s = statistics.median(trial.one_off_s for trial in baselines)
    result.startup_s = max(statistics.median(trial.one_off_s for trial in trials) - usual_s, 0)
    # The scout has compiled with an empty cache, and did that in its warm-up.
    compiling_s = scout.start_s - min(trial.start_s for trial in trials) if scout.compiles else 0
    result.first_startup_s = result.startup_s + max(compiling_s, 0)
    result.pays_after_steps = math.ceil(1000 * result.startup_s / (before_ms - after_ms))
    has_pauses = any(trial.pause_ms is not None for trial in (*baselines, *trials))
    result.epoch_ends_timed = has_pauses if scout.loaders or has_pauses else None
    result.baseline_avoids_cudnn = baselines[0].avoids_cudnns_attention


def _peak_gb(trials: list[Measurement]) -> float | None:
    return max((trial.peak_gb for trial in trials if trial.peak_gb), default=None)


def _row(search: SpeedSearch, name: SpeedUp, result: TuneResult) -> Tried:
    if name is SpeedUp.CUDA_GRAPHS:
        return Tried(name, "not_applicable", None, "it is compile and replay, which are tried by those names")
    if reason := search.why_not.get(name):
        return Tried(name, "not_applicable", None, reason)
    if name not in search.allowed:
        needs_the_option = "it changes the maths, so it takes --lower-precision"
        return Tried(name, "not_tried", None, needs_the_option if name in LOWER_PRECISION else LEFT_OUT)
    if fault := search.blame.faults.get(name):
        return Tried(name, fault.outcome, None, fault.reason)
    choices = [scout.choice for scout in reversed(search.scouts)]
    gain = next((choice.gains[name] for choice in choices if name in choice.gains), None)
    if name in result.speedups and all(name in choice.coming for choice in choices):
        return Tried(name, "kept", None, "as auto keeps it; it is not ready until later in a long epoch")
    if name in result.speedups:
        return Tried(name, "kept", result.speedup if result.speedups == [name] else gain, name.summary)
    if reason := search.passed_over.get(name):
        return Tried(name, "not_tried", None, reason)
    proof = next((proof for proof in reversed(search.proofs) if name in proof.changes), None)
    if proof and not proof.holds:
        return _unproved(name, gain, proof, result)
    for scout in reversed(search.scouts):
        if name in scout.changes and scout is search.best and search.best is not (proof and proof.scout):
            return Tried(name, "not_tried", gain, f"{_why_it_ended(result)} before a gain was proved")
        if name in scout.changes:
            reason = why_data_hides_a_gain(scout)
            return Tried(
                name, "no_gain", None if reason else gain, reason or "no clear gain beside the others"
            )
        if reason := scout.choice.failed.get(name):
            return Tried(name, "failed", None, reason)
        if name in scout.choice.no_gain or name in TRIED_BY_AUTO:
            reason = scout.choice.no_gain.get(name) or _found_nothing_to_do(name, scout.changes)
            return Tried(name, "no_gain", scout.choice.gains.get(name), reason)
    if result.stopped or result.out_of_time or result.failure:
        return Tried(name, "not_tried", None, f"{_why_it_ended(result)} first")
    return Tried(name, "no_gain", None, _found_nothing_to_do(name, BASELINE))


def _found_nothing_to_do(name: SpeedUp, beside: SpeedUpSet) -> str:
    if name is SpeedUp.WORKERS and SpeedUp.CACHE_DATA in beside:
        return "cache_data leaves it no wait to shorten"
    is_for_data = name in (SpeedUp.WORKERS, SpeedUp.CACHE_DATA)
    return "it would not shorten the wait for data" if is_for_data else "it found nothing to speed up"


def _unproved(name: SpeedUp, gain: float | None, proof: Proof, result: TuneResult) -> Tried:
    ratio = proof.ratio
    if not (proof.has_run and ratio and ratio.interval and proof.trials):
        return Tried(name, "not_tried", gain, f"{_why_it_ended(result)} before a gain was proved")
    (low, high), proved = ratio.interval, listed(proof.changes) if len(proof.changes) > 1 else "it"
    gain = ratio.value if len(proof.changes) == 1 else gain
    gave = "very different gains" if high > _TOO_WIDE_TO_QUOTE * low else f"{low:.2f} to {high:.2f} times"
    message = f"{proved} gave {gave} in fresh runs"
    if proof.was_cut:
        return Tried(name, "not_tried", gain, f"{message}, and {TOO_FEW_RUNS}")
    return Tried(name, "no_gain", gain, message)


def _why_it_ended(result: TuneResult) -> str:
    if result.failure:
        return "the baseline went wrong"
    return "it was stopped" if result.stopped else "the budget ended"
