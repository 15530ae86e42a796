"""The result of one trial of `tune`: its step time, losses and loaders, or why it failed."""

from dataclasses import dataclass, field

import numpy as np

from gputui.analysis.metrics import speedups
from gputui.analysis.tuning import steady_state
from gputui.analysis.verdict import Verdict
from gputui.data.run import RunData
from gputui.data.series import Floats, Mask
from gputui.protocol.notices import Topic
from gputui.protocol.series import StepSeries
from gputui.protocol.speedups import SpeedUp, in_order
from gputui.protocol.trials import WARM_STEPS, LoaderReport, Pace, TrialReport
from gputui.units import plural

SpeedUpSet = frozenset[SpeedUp]
"""The speed-ups that a trial ran with."""
BASELINE: SpeedUpSet = frozenset()
NEEDS_TORCH = "It ran no backward pass from a loss in torch, which tune needs at each step."


@dataclass(frozen=True, kw_only=True)
class Measurement:
    changes: SpeedUpSet
    failure: str | None = None
    """Why it has no figures: it crashed, hung or was too short."""
    was_cut: bool = False
    """Whether the budget or the user ended it, or kept it from starting. It then says nothing."""
    cut_warming_s: float = 0
    """If it was cut during its warm-up, how long that had taken."""
    step_ms: float = 0
    losses: Floats = field(default_factory=lambda: np.empty(0))
    loaders: list[LoaderReport] = field(default_factory=list)
    start_s: float = 0
    """From its launch to the end of its warm-up."""
    one_off_s: float = 0
    """What its first steps and all compiling took, beyond the time of usual steps."""
    has_whole_epochs: bool = False
    """Whether `step_ms` has the work at the ends of epochs in it."""
    compiles: bool = False
    peak_gb: float | None = None
    data_share: float = 0
    why_not: dict[str, str] = field(default_factory=dict)
    turned_off: dict[SpeedUp, str] = field(default_factory=dict)
    """Those of its changes that turned themselves off, each with the reason."""

    @property
    def is_timed(self) -> bool:
        return self.step_ms > 0

    @property
    def first_non_finite_step(self) -> int | None:
        finite = np.isfinite(self.losses)
        return None if finite.all() else int(finite.argmin()) + 1


def losses_of(run: RunData) -> Floats:
    return run.lead.series[StepSeries.LOSS].y.copy()


def with_guard_notice(failure: str, run: RunData) -> str:
    """Adds which write of a trial is the likely reason for its failure, and what to run instead."""
    return " ".join([failure, *(notice.text for notice in run.notices if notice.topic == Topic.GUARD)])


def _data_share(run: RunData) -> float:
    """The share of a trial's own steps that waits for data. Only some steps have their phases timed."""
    series = run.lead.series
    steps, waits_ms = series[StepSeries.DATA_MS].between(run.steps_before + WARM_STEPS + 1, run.lead.steps)
    found, step_ms = run.lead.timed_ms.lookup(steps)
    return float(waits_ms[found].sum() / step_ms.sum()) if step_ms.sum() > 0 else 0


def _hidden_by_long_epochs(report: TrialReport, times: steady_state.SteadyTimes) -> dict[str, str]:
    if times.has_whole_epochs or not any(loader.fills_a_cache for loader in report.loaders):
        return {}
    return {SpeedUp.WORKERS: "its dataset fills a cache in the first epoch, which workers would not share"}


def _is_one_off(run: RunData) -> Mask:
    steps = run.lead.series[StepSeries.STEP_MS].x
    return run.lead.series[StepSeries.PROFILED].lookup(steps)[0] | (steps <= speedups.settled_after(run))


def _turned_off(changes: SpeedUpSet, run: RunData, report: TrialReport) -> dict[SpeedUp, str]:
    """One that fails its first check has never been in use, and only its notice tells of it."""
    notices = (notice.text for notice in run.notices if notice.topic == Topic.SPEEDUP_NOT_APPLIED)
    said = {name: words.removesuffix(".") for name, _, words in (text.partition(" ") for text in notices)}
    has_acted = speedups.first_steps(run).keys() | (said.keys() - report.why_not.keys())
    gone = in_order(has_acted - speedups.in_use(run))
    return {name: f"it {said.get(name, 'was turned off')}" for name in gone if name in changes}


def measure_trial(
    changes: SpeedUpSet,
    pace: Pace,
    run: RunData,
    verdict: Verdict,
    report: TrialReport | None,
    start_s: float,
) -> Measurement:
    """Reads a trial that has ended."""
    losses = losses_of(run)
    died = verdict.cause is not None and verdict.cause.kind != "nan"
    if died or verdict.status == "interrupted" or verdict.command_exit_code:
        return Measurement(changes=changes, failure=with_guard_notice(verdict.headline, run), losses=losses)
    if report is None or run.from_log is not False or not len(losses):
        hint = "" if len(losses) else " If it resumes from a finished checkpoint, move that away first."
        return Measurement(changes=changes, failure=with_guard_notice(NEEDS_TORCH + hint, run))
    times = steady_state.times(run.lead.series[StepSeries.STEP_MS].y, report, pace, _is_one_off(run))
    if times is None:
        message = f"It ended after {plural(run.steps_made, 'step')}, which is too few to time."
        return Measurement(changes=changes, failure=message, losses=losses)
    return Measurement(
        changes=changes,
        step_ms=times.step_ms,
        losses=losses,
        loaders=report.loaders,
        start_s=start_s,
        one_off_s=times.one_off_s,
        compiles=report.compiles,
        peak_gb=verdict.metrics.peak_mem_gb,
        data_share=_data_share(run),
        why_not=report.why_not | _hidden_by_long_epochs(report, times),
        has_whole_epochs=times.has_whole_epochs,
        turned_off=_turned_off(changes, run, report),
    )
