"""`fit`: searches for the largest batch that fits in memory, and the fastest."""

from collections.abc import Generator, Mapping
from typing import Literal

from msgspec import Struct

from gputui.analysis.tuning.measurement import with_guard_notice
from gputui.analysis.verdict import Verdict
from gputui.config.presets import Preset
from gputui.config.resolve import editable, resolve
from gputui.events import FORMAT
from gputui.protocol.trials import TrialOptions
from gputui.recorder.job import trial_guard
from gputui.recorder.launch import LaunchOptions
from gputui.trials.lifecycle import Plan, SequentialTrials, TrialSpec

NO_BOUND = 2**30
NEEDS_A_BOUND = "On a CPU, give --max N: running out of RAM can take the whole machine down."
TRIAL_STEPS = 12
CONFIRMING_FACTOR = 5
RESOLUTION = 1 / 16
_BACKING_OFF = (0.9, 0.75, *[0.5] * 30)
"""The share of the value that is tried next, after each longer run that runs out of memory."""
# A short trial on a huge batch would fail these, or spend minutes on them, and they are not the question.
_UNCHECKED = {"checks.matches_cpu": "no"} | {
    f"checks.{name}": "off"
    for name in ("max_loss_ratio", "max_final_loss", "max_peak_mem_gb", "max_step_drift_pct")
}


class Attempt(Struct, frozen=True):
    value: int
    run: str
    outcome: Literal["fits", "oom", "failed"]
    throughput: float | None
    throughput_unit: str | None
    median_step_ms: float | None
    peak_mem_gb: float | None
    confirming: bool


class FitResult(Struct, kw_only=True):
    format: int = FORMAT
    key: str
    largest: int | None = None
    smallest_oom: int | None = None
    recommended: int | None = None
    """The largest less the headroom, once a longer run has confirmed it."""
    fastest: int | None = None
    failure: str | None = None
    """The headline of a trial that failed for another reason than memory."""
    trials: list[Attempt] = []


class _OtherFailure(Exception):
    pass


class Fit(SequentialTrials):
    title = "Fit"

    def __init__(
        self,
        preset: Preset,
        key: str,
        changes: Mapping[str, str],
        device: str,
        bounds: tuple[int, int],
        headroom: float,
        may_go_unconfined: bool = False,
    ) -> None:
        """Raises UsageError if a command's trials could change the user's files."""
        self.result = FitResult(key=key)
        self._preset, self._device, self._bounds, self._headroom = preset, device, bounds, headroom
        unchecked = {name: value for name, value in _UNCHECKED.items() if name in editable(preset)}
        self._changes = {**unchecked, **changes}
        first = resolve(preset, {"steps": str(TRIAL_STEPS), **changes, key: str(bounds[0])}, device)
        self._steps = first.steps or 1
        self._guard: TrialOptions | None = None
        if not first.traits.has_worker:
            self._guard = TrialOptions(is_confined=trial_guard.can_confine(may_go_without=may_go_unconfined))
        super().__init__()

    def plan(self) -> Plan:
        try:
            yield from self._search()
            yield from self._confirm()
        except _OtherFailure as failure:
            self.result.failure = str(failure)

    def _search(self) -> Plan:
        value, most = self._bounds
        result = self.result
        while True:
            yield from self._try(value)
            low, high = result.largest or 0, result.smallest_oom
            if low == most or (high and high - low <= max(1, low * RESOLUTION)):
                return
            value = min(2 * low, most) if high is None else (low + high) // 2

    def _confirm(self) -> Plan:
        result = self.result
        value = result.largest or 0
        value = max(int(value * (1 - self._headroom)), 1) if value and result.smallest_oom else value
        for share in _BACKING_OFF:
            if value and (yield from self._try(value, confirming=True)):
                result.recommended = value
                return
            value = int(value * share)

    def _try(self, value: int, *, confirming: bool = False) -> Generator[TrialSpec, Verdict, bool]:
        result, steps = self.result, self._steps * (CONFIRMING_FACTOR if confirming else 1)
        config = resolve(
            self._preset, self._changes | {result.key: str(value), "steps": str(steps)}, self._device
        )
        stop_after = steps if self._guard else None
        verdict = yield TrialSpec(
            f"{result.key}={value}", config, LaunchOptions(trial=self._guard), stop_after
        )
        cause = verdict.cause.kind if verdict.cause else None
        died = cause is not None or verdict.status == "interrupted"
        metrics = verdict.metrics
        outcome: Literal["fits", "oom", "failed"] = "fits" if metrics.steps and not died else "failed"
        if cause == "oom":
            outcome = "oom"
        speed = (
            (metrics.throughput, metrics.throughput_unit, metrics.median_step_ms)
            if outcome == "fits"
            else (None, None, None)
        )
        result.trials.append(Attempt(value, verdict.id, outcome, *speed, metrics.peak_mem_gb, confirming))
        if outcome == "failed":
            assert self.latest
            raise _OtherFailure(with_guard_notice(f"{result.key}={value}: {verdict.headline}", self.latest))
        if verdict.environment.device_kind == "cpu" and self._bounds[1] == NO_BOUND:
            raise _OtherFailure(NEEDS_A_BOUND)
        result.smallest_oom = min(
            (attempt.value for attempt in result.trials if attempt.outcome == "oom"), default=None
        )
        fitting = [
            attempt
            for attempt in result.trials
            if attempt.outcome == "fits" and attempt.value < (result.smallest_oom or attempt.value + 1)
        ]
        result.largest = max((attempt.value for attempt in fitting), default=None)
        timed = [
            (attempt.throughput or attempt.value / attempt.median_step_ms, attempt.value)
            for attempt in fitting
            if attempt.median_step_ms
        ]
        result.fastest = max(timed)[1] if timed else None
        return outcome == "fits"
