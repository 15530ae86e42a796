"""The result of one trial of `tune`: its step time, losses and choices, or why it failed."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gputui.analysis.metrics import speedups
from gputui.analysis.tuning import steady_state
from gputui.analysis.tuning.steady_state import FIRST_TIMED, SHORTEST_PERIOD, SteadyTimes, TrialSteps
from gputui.analysis.verdict import Verdict
from gputui.data.run import RunData
from gputui.data.series import Floats, Indices
from gputui.protocol.notices import Topic
from gputui.protocol.series import StepSeries
from gputui.protocol.speedups import SpeedUp, in_order
from gputui.protocol.trials import (
    WARM_STEPS,
    Choice,
    LargerBatch,
    LoaderReport,
    Pace,
    StepProfile,
    TrialReport,
)
from gputui.units import plural

SpeedUpSet = frozenset[SpeedUp]
"""The speed-ups that a trial ran with."""
BASELINE: SpeedUpSet = frozenset()
NEEDS_TORCH = "It ran no backward pass from a loss in torch, which tune needs at each step."
_SIGNS_OF_OTHER_RESULTS = (Topic.SPEEDUP_DIFFERED, Topic.SPEEDUP_CHANGES_DATA)
_FILLS_A_CACHE = "its dataset fills a cache in the first epoch, which is longer than a trial"


@dataclass(frozen=True, kw_only=True)
class Measurement:
    changes: SpeedUpSet
    """Of a trial that chose its own, those that it ended with."""
    chose: bool = False
    failure: str | None = None
    """Why it has no figures: it crashed, hung or was too short."""
    was_cut: bool = False
    """Whether the budget or the user ended it, or kept it from starting. It then says nothing."""
    cut_warming_s: float = 0
    """If it was cut during its warm-up, how long that had taken."""
    usual_ms: float = 0
    pause_ms: float | None = None
    """What evaluations, checkpoints and the starts of epochs add to each step. None if none was timed."""
    first_pause: int | None = None
    """The steps that it had made by then."""
    period: int = 0
    """The steps from each pause to the next, if they are always as many."""
    slow_steps: int = 0
    turn_s: float = 0
    """The time of all its steps after the warm-up."""
    is_settled: bool = True
    """False if it ended while it was still choosing."""
    losses: Floats = field(default_factory=lambda: np.empty(0))
    loaders: list[LoaderReport] = field(default_factory=list)
    start_s: float = 0
    """From its launch to the end of its warm-up."""
    set_up_s: float = 0
    """What its later steps took beyond their usual time."""
    one_off_s: float = 0
    """That, and the same of its warm-up."""
    compiles: bool = False
    peak_gb: float | None = None
    data_ms: float = 0
    """How long a usual step waits for data."""
    choice: Choice = field(default_factory=lambda: Choice([], [], {}, {}, {}, {}))
    other_results: str | None = None
    """The notice of a speed-up that has found that it changed the training."""
    avoids_cudnns_attention: bool = False
    profile: StepProfile | None = None
    larger_batch: LargerBatch | None = None

    @property
    def is_baseline(self) -> bool:
        return not (self.changes or self.chose)

    @property
    def is_timed(self) -> bool:
        return self.usual_ms > 0

    @property
    def step_ms(self) -> float:
        return self.usual_ms + (self.pause_ms or 0)

    @property
    def first_non_finite_step(self) -> int | None:
        finite = np.isfinite(self.losses)
        return None if finite.all() else int(finite.argmin()) + 1


def comparable_ms(ours: Sequence[Measurement], theirs: Sequence[Measurement]) -> list[float]:
    """The step times of the first trials, with the pauses that only other trials have reached.

    Where only the faster side has, a pause is taken to be as long on both. That can only lower the gain.
    """
    timed = [trial for trial in ours if trial.pause_ms is not None]
    timed = timed or [trial for trial in theirs if trial.pause_ms is not None]
    if not timed:
        return [trial.step_ms for trial in ours]
    pause_ms = statistics.fmean(trial.pause_ms or 0 for trial in timed)
    due_at = min(trial.first_pause or 0 for trial in timed)

    def has_missed_them(trial: Measurement) -> bool:
        return trial.pause_ms is None and (trial.first_pause is not None or len(trial.losses) <= 2 * due_at)

    return [trial.step_ms + (pause_ms if has_missed_them(trial) else 0) for trial in ours]


def gain_of(trial: Measurement, over: Measurement) -> float:
    return comparable_ms([over], [trial])[0] / comparable_ms([trial], [over])[0]


def losses_of(run: RunData) -> Floats:
    return run.lead.series[StepSeries.LOSS].y.copy()


def steps_of(
    run: RunData, pace: Pace, weighing: range | None, report: TrialReport | None = None
) -> TrialSteps:
    series = run.lead.series
    count = report.steps if report else None
    numbers, step_ms = series[StepSeries.STEP_MS].x[:count], series[StepSeries.STEP_MS].y[:count]
    is_one_off = series[StepSeries.PROFILED].lookup(numbers)[0] | (numbers <= speedups.settled_after(run))
    if report:
        is_one_off[[step - 1 for step in report.compiling_steps if step <= len(numbers)]] = True
    has_pause = series[StepSeries.HAS_PAUSE].lookup(numbers)[0]
    if pace.period:
        for index in (pace.period, pace.period + 1):
            has_pause[index :: pace.period] = True
    return TrialSteps(step_ms, is_one_off, has_pause, weighing or range(0))


def first_timed(pace: Pace, weighing: range | None) -> int:
    return max(FIRST_TIMED, pace.slow_steps, 0 if weighing is None else weighing.stop)


def with_guard_notice(failure: str, run: RunData) -> str:
    """Adds which write of a trial is the likely reason for its failure, and what to run instead."""
    return " ".join([failure, *(notice.text for notice in run.notices if notice.topic == Topic.GUARD)])


def measure_trial(
    named: SpeedUpSet,
    pace: Pace,
    run: RunData,
    verdict: Verdict,
    report: TrialReport | None,
    *,
    start_s: float,
    weighing: range | None = None,
    was_enough: bool = False,
) -> Measurement:
    """Reads a trial that has ended. If it `was_enough` and has reported, it does not matter how it ended."""
    losses, chose = losses_of(run)[: report.steps if report else None], pace.choosing is not None
    changes = named | frozenset(in_order(speedups.in_use(run))) if chose else named

    def failed(why: str) -> Measurement:
        return Measurement(changes=changes, chose=chose, failure=why, losses=losses)

    died = verdict.cause is not None and verdict.cause.kind != "nan"
    if (died or verdict.status == "interrupted" or verdict.command_exit_code) and not (was_enough and report):
        return failed(with_guard_notice(verdict.headline, run))
    if report is None or run.from_log is not False or not len(losses):
        hint = "" if len(losses) else " If it resumes from a finished checkpoint, move that away first."
        return failed(with_guard_notice(NEEDS_TORCH + hint, run))
    steps = steps_of(run, pace, weighing, report)
    settled = steady_state.times(steps, first_timed(pace, weighing))
    times = settled or steady_state.times(steps, FIRST_TIMED)
    if times is None:
        return failed(f"It ended after {plural(run.steps_made, 'step')}, which is too few to time.")
    loader = max(report.loaders, key=lambda loader: loader.fetches, default=None)
    in_time = steady_state.share_made_in_time(loader, times.timed) if loader and not times.pause_steps else 1
    notices = (notice.text for notice in run.notices if notice.topic in _SIGNS_OF_OTHER_RESULTS)
    return Measurement(
        changes=frozenset(report.choice.in_use) if chose else named,
        chose=chose,
        usual_ms=times.usual_ms / in_time,
        # An upper bound can only lower a gain, unless it is the baseline's.
        pause_ms=times.most_pause_ms if times.pause_ms is None and (named or chose) else times.pause_ms,
        first_pause=next(iter(times.pause_steps), None),
        period=_period(times.pause_steps),
        slow_steps=times.slow_steps,
        turn_s=float(steps.ms[FIRST_TIMED:].sum()) / 1000,
        is_settled=settled is not None and (weighing is not None or not chose),
        losses=losses,
        loaders=report.loaders,
        start_s=start_s,
        set_up_s=times.one_off_s,
        one_off_s=report.warm_up_s - WARM_STEPS * times.usual_ms / 1000 + times.one_off_s,
        compiles=report.compiles,
        peak_gb=_peak_gb(run, report),
        data_ms=_data_ms(run, times.timed) + times.usual_ms * (1 / in_time - 1),
        choice=report.choice._replace(why_not=report.choice.why_not | _hidden_by_long_epochs(report, times)),
        other_results=next(notices, None),
        avoids_cudnns_attention=report.avoids_cudnns_attention,
        profile=report.profile,
        larger_batch=report.larger_batch,
    )


def _period(pause_steps: list[int]) -> int:
    """In a loop that counts from 0, each pause comes a step later. Short periods need no telling."""
    gap, *others = set(np.diff(pause_steps).tolist()) or {0}
    return gap if gap >= SHORTEST_PERIOD and not others and pause_steps[0] - gap in (0, 1) else 0


def _peak_gb(run: RunData, report: TrialReport) -> float | None:
    peaks = run.lead.series[StepSeries.PEAK_MEM_GB].between(0, run.steps_before + report.steps)[1]
    return float(peaks.max()) if len(peaks) else None


def _data_ms(run: RunData, timed: Indices) -> float:
    """Only some steps have their phases timed."""
    series = run.lead.series
    waits_ms = series[StepSeries.DATA_MS].lookup(series[StepSeries.STEP_MS].x[timed])[1]
    return float(waits_ms.mean()) if len(waits_ms) else 0


def _hidden_by_long_epochs(report: TrialReport, times: SteadyTimes) -> dict[SpeedUp, str]:
    if times.pause_steps or not any(loader.fills_a_cache for loader in report.loaders):
        return {}
    return dict.fromkeys((SpeedUp.WORKERS, SpeedUp.CACHE_DATA), _FILLS_A_CACHE)
