"""The trial series of `tune`: it connects the search to the scheduler and to real processes."""

import dataclasses
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from gputui.analysis.tuning.measurement import Measurement
from gputui.analysis.verdict import Verdict
from gputui.config.run_config import Checks, Config
from gputui.config.schema import Profiling
from gputui.errors import UsageError
from gputui.protocol.speedups import DEFAULT_BUDGET_MINUTES, LOWER_PRECISION, SpeedUp
from gputui.protocol.trials import TrialOptions
from gputui.recorder import launch
from gputui.recorder.job import trial_guard
from gputui.trials.lifecycle import TrialSeries
from gputui.trials.tune.budget import Budget, TrialRequest
from gputui.trials.tune.result import TrialSummary, TuneResult, result_of
from gputui.trials.tune.scheduler import TrialScheduler, max_concurrent_trials
from gputui.trials.tune.search import SpeedSearch
from gputui.trials.tune.timed_trial import TimedTrial


class Tuner(TrialSeries[Measurement]):
    title = "Tune"

    def __init__(
        self,
        config: Config,
        options: launch.LaunchOptions = launch.DEFAULT_OPTIONS,
        *,
        budget_s: float = 60 * DEFAULT_BUDGET_MINUTES,
        only: Iterable[SpeedUp] | None = None,
        lowers_precision: bool = False,
        may_go_unconfined: bool = False,
    ) -> None:
        """The budget counts from the first `poll`. Raises UsageError if trials cannot be confined."""
        super().__init__()
        self.config, self.options = config.without_repeats(), options
        self.command = config.command or []
        self._guard = TrialOptions(is_confined=trial_guard.can_confine(may_go_without=may_go_unconfined))
        allowed = frozenset(SpeedUp) - LOWER_PRECISION if only is None else frozenset(only)
        if SpeedUp.CUDA_GRAPHS in allowed:
            allowed = allowed - {SpeedUp.CUDA_GRAPHS} | {SpeedUp.COMPILE, SpeedUp.REPLAY}
        allowed |= LOWER_PRECISION if lowers_precision else frozenset()
        self.budget = Budget(budget_s, lambda: budget_s - self.elapsed_s)
        self.search = SpeedSearch(allowed, self.budget, follows_the_profile=only is None)
        self.scheduler = TrialScheduler(self.budget, self._start)
        self.scheduler.on_measured = self._collect
        self.failed_baseline: Verdict | None = None
        self._first_result_s: float | None = None
        self._plan = self.search.plan()
        self._began_at: float | None = None
        self._ended_at: float | None = None
        self._store: tempfile.TemporaryDirectory[str] | None = None
        """The trials' run folders. They are no measure of the script, so they stay out of the user's runs."""

    @property
    def running(self) -> Sequence[TimedTrial]:
        return self.scheduler.running

    @property
    def purpose(self) -> str:
        """What the running trials are for."""
        return self.scheduler.round.purpose if self.scheduler.round else "starting"

    @property
    def elapsed_s(self) -> float:
        return 0 if self._began_at is None else (self._ended_at or time.monotonic()) - self._began_at

    @property
    def result(self) -> TuneResult:
        result = result_of(self.search, self.command, stopped=self.stopped)
        result.trials = list(map(TrialSummary.of, self.finished))
        result.duration_s = self.elapsed_s
        result.first_result_s = (self._first_result_s or self.elapsed_s) if result.confirmed else None
        return result

    @property
    def tuned_config(self) -> Config:
        """The settings of a real run with what was kept."""
        return replace(self.config, speedups=self.result.speedups, profile=Profiling())

    def _advance(self) -> None:
        if self._began_at is None:
            self._began_at = time.monotonic()
            self._store = tempfile.TemporaryDirectory(prefix="gputui-tune-", ignore_cleanup_errors=True)
            self.scheduler.begin(next(self._plan))
        while (measurements := self.scheduler.poll(stopping=self.stopped)) is not None:
            if self.stopped:
                self.search.stop(measurements)
                raise StopIteration
            self.scheduler.begin(self._plan.send(measurements))
            if self.search.proved:
                self._first_result_s = self._first_result_s or self.elapsed_s

    def _fail(self, error: UsageError) -> None:
        self.search.failure = str(error)
        super()._fail(error)

    def _finish(self) -> None:
        super()._finish()
        self._ended_at = time.monotonic()
        if self._store:
            self._store.cleanup()

    def _start(self, request: TrialRequest, is_concurrent: bool) -> TimedTrial:
        assert self._store
        options = dataclasses.replace(self.options, store=Path(self._store.name), trial=self._guard)
        config = replace(self.config, baseline=None, profile=Profiling(), checks=Checks())
        return TimedTrial(request, config, options, is_concurrent=is_concurrent)

    def _collect(self, trial: TimedTrial) -> None:
        assert trial.measurement
        measurement, is_first = trial.measurement, not self.finished
        if trial.request.pace.is_first and not is_first:  # The one before has seen only a slow start.
            self.finished[0] = dataclasses.replace(self.finished[0], usual_ms=0, pause_ms=None)
        if not measurement.was_cut:
            self.finished.append(measurement)
        if is_first and measurement.is_timed:
            self.budget.concurrency = max_concurrent_trials(trial.run, trial.run.verdict(), measurement)
        elif measurement.failure and measurement.is_baseline:
            self.failed_baseline = trial.run.verdict()
        trial.clean_up()
