"""Tuning a command. Whoever shows it calls `poll`, so nothing here blocks."""

import shutil
import tempfile
import time
from collections.abc import Iterable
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
from gputui.trials.tune import room
from gputui.trials.tune.bench import Bench, TrialRequest
from gputui.trials.tune.heats import Heats
from gputui.trials.tune.live_trial import LiveTrial
from gputui.trials.tune.result import TrialSummary, TuneResult, result_of
from gputui.trials.tune.search import SpeedSearch


class Tuner:
    def __init__(
        self,
        config: Config,
        place: launch.Placement = launch.HERE,
        *,
        budget_s: float = 60 * DEFAULT_BUDGET_MINUTES,
        only: Iterable[SpeedUp] | None = None,
        lowers_precision: bool = False,
        may_go_unconfined: bool = False,
    ) -> None:
        """The budget counts from the first `poll`. Raises UsageError if trials cannot be confined."""
        self.config, self.place = config.without_repeats(), place
        self.command = config.command or []
        self._orders = TrialOptions(is_confined=trial_guard.can_confine(may_go_without=may_go_unconfined))
        allowed = frozenset(SpeedUp) - LOWER_PRECISION if only is None else frozenset(only)
        self.bench = Bench(budget_s, lambda: budget_s - self.elapsed_s)
        self.search = SpeedSearch(allowed | LOWER_PRECISION if lowers_precision else allowed, self.bench)
        self.heats = Heats(self.bench, self._start)
        self.heats.on_measured = self._note
        self.measurements: list[Measurement] = []
        """Those of all the trials that ran to an end, in that order."""
        self.failed_baseline: Verdict | None = None
        self.stopped = self.done = False
        self._plan = self.search.plan()
        self._began_at: float | None = None
        self._ended_at: float | None = None
        self._store: tempfile.TemporaryDirectory[str] | None = None
        """The trials' run folders. They are no measure of the script, so they stay out of the user's runs."""

    @property
    def elapsed_s(self) -> float:
        return 0 if self._began_at is None else (self._ended_at or time.monotonic()) - self._began_at

    @property
    def result(self) -> TuneResult:
        result = result_of(self.search, self.command, stopped=self.stopped)
        result.trials, result.duration_s = list(map(TrialSummary.of, self.measurements)), self.elapsed_s
        return result

    @property
    def tuned_config(self) -> Config:
        """The settings of a real run with what was kept."""
        return replace(self.config, speedups=self.result.speedups, profile=Profiling())

    def stop(self) -> None:
        """Makes the next `poll` end the trials. They have nothing to save."""
        if not self.done:
            self.stopped = True

    def poll(self) -> None:
        if self.done:
            return
        try:
            self._advance()
        except StopIteration:
            self._finish()
        except UsageError as error:  # A trial could not be started.
            self.search.failure, self.stopped = str(error), bool(self.heats.running)
            if not self.heats.running:
                self._finish()
            raise

    def _advance(self) -> None:
        if self._began_at is None:
            self._began_at = time.monotonic()
            self._store = tempfile.TemporaryDirectory(prefix="gputui-tune-", ignore_cleanup_errors=True)
            self.heats.begin(next(self._plan))
        while (measurements := self.heats.poll(stopping=self.stopped)) is not None:
            if self.stopped:
                self.search.stop(measurements)
                raise StopIteration
            self.heats.begin(self._plan.send(measurements))

    def _finish(self) -> None:
        self.done, self._ended_at = True, time.monotonic()
        if self._store:
            self._store.cleanup()

    def _start(self, request: TrialRequest, has_company: bool) -> LiveTrial:
        assert self._store
        place = launch.Placement(
            cwd=self.place.cwd,
            variables=self.place.variables,
            store=Path(self._store.name),
            trial=self._orders,
        )
        config = replace(self.config, baseline=None, profile=Profiling(), checks=Checks())
        return LiveTrial(request, config, place, has_company=has_company)

    def _note(self, trial: LiveTrial) -> None:
        assert trial.measurement
        measurement, is_first = trial.measurement, not self.measurements
        if not measurement.was_cut:
            self.measurements.append(measurement)
        if is_first and measurement.is_timed:
            self.bench.width = room.width_for(trial.run, trial.run.verdict(), measurement)
        elif measurement.failure and not measurement.changes:
            self.failed_baseline = trial.run.verdict()
        shutil.rmtree(trial.run.folder.path, ignore_errors=True)
