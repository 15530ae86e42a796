"""A trial of `tune`: it warms up, waits for its turn, is timed, and gives a Measurement."""

import time
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

import msgspec

from gputui.analysis.metrics import speedups
from gputui.analysis.tuning import measurement, steady_state
from gputui.analysis.tuning.measurement import NEEDS_TORCH, Measurement, losses_of
from gputui.config.run_config import Config
from gputui.protocol.notices import Topic
from gputui.protocol.series import StepSeries
from gputui.protocol.speedups import AUTO, in_order
from gputui.protocol.trials import CHOSEN, ENOUGH, FINISHED, GO, REPORT, WAITING, TrialOptions, TrialReport
from gputui.recorder import launch
from gputui.trials.lifecycle import Trial
from gputui.trials.tune.budget import TrialRequest

_SIGNS_OF_NO_PROBE = (Topic.PROBE_ABSENT, Topic.PROBE_OFF)
_WAITING_POLL_S, _JUDGING_POLL_S = 2.0, 0.3
_RUNAWAY_STEPS = 500
"""A trial that has so many losses and still does not wait for its turn is never going to."""


class TrialState(Enum):
    WARMING = auto()
    WAITING = auto()
    TIMED = auto()
    REPORTING = auto()
    ENDING = auto()
    OVER = auto()


class TimedTrial(Trial):
    def __init__(
        self, request: TrialRequest, config: Config, options: launch.LaunchOptions, *, is_concurrent: bool
    ) -> None:
        self.request, self.is_concurrent = request, is_concurrent
        self.state = TrialState.WARMING
        self.measurement: Measurement | None = None
        self.longest_idle_s = 0.0
        """The longest that it has gone without a step, other than waiting for its turn."""
        self._launched_at = self._released_at = self._moved_at = self._polled_at = time.monotonic()
        self._start_s, self._steps = 0.0, 0
        self._aborted: Measurement | None = None
        """Its measurement, but for the losses, if it was cut or has failed."""
        names = [str(name) for name in in_order(request.changes)]
        config = msgspec.structs.replace(config, speedups=[AUTO, *names] if request.pace.choosing else names)
        paced = (options.trial or TrialOptions())._replace(pace=request.pace)
        super().__init__(config, replace(options, trial=paced))

    @property
    def idle_s(self) -> float:
        is_working = self.state in (TrialState.WARMING, TrialState.TIMED, TrialState.REPORTING)
        return time.monotonic() - self._moved_at if is_working else 0

    def poll(self) -> None:
        if self.state is TrialState.OVER or (
            self.state is TrialState.WAITING and not self._is_due(_WAITING_POLL_S)
        ):
            return
        has_ended = self.has_ended()
        self.longest_idle_s = max(self.longest_idle_s, self.idle_s)
        if self.run.steps_made != self._steps:
            self._steps = self.run.steps_made
            self._moved_at = time.monotonic()
        if has_ended:
            self.measurement = self._measure()
            self.state = TrialState.OVER
        elif notice := next(
            (notice for notice in self.run.notices if notice.topic in _SIGNS_OF_NO_PROBE), None
        ):
            self.fail(notice.text)
        elif self.state is TrialState.WARMING and self._file(WAITING).exists():
            self.state = TrialState.WAITING
            self._start_s = time.monotonic() - self._launched_at
        elif self.state is TrialState.WARMING and len(self.run.lead.series[StepSeries.LOSS]) > _RUNAWAY_STEPS:
            self.fail(NEEDS_TORCH)
        elif self.state is TrialState.TIMED and self._has_run_enough():
            self._signal(ENOUGH)
            self.state = TrialState.REPORTING
        elif self.state is TrialState.REPORTING and self._file(FINISHED).exists():
            self._end()

    def _is_due(self, every_s: float) -> bool:
        """For work that is done only now and then, so as not to slow the trial that is being timed."""
        if time.monotonic() - self._polled_at < every_s:
            return False
        self._polled_at = time.monotonic()
        return True

    def release(self) -> None:
        """Gives it its turn."""
        self._signal(GO)
        self.state = TrialState.TIMED
        self._moved_at = self._released_at = time.monotonic()

    def _has_run_enough(self) -> bool:
        pace, turn_s = self.request.pace, time.monotonic() - self._released_at
        if turn_s < pace.least_s or not self._is_due(_JUDGING_POLL_S):
            return False
        weighing = self._weighing()
        steps = measurement.steps_of(self.run, pace, weighing)
        if turn_s >= pace.most_s:
            return steady_state.times(steps, steady_state.FIRST_TIMED) is not None
        if pace.choosing and weighing is None:
            return False
        return steady_state.is_enough(steps, measurement.first_timed(pace, weighing), pace)

    def _weighing(self) -> range | None:
        """The steps in which it has weighed its speed-ups, once it has chosen."""
        with suppress(OSError):
            return range(*msgspec.json.decode(self._file(CHOSEN).read_bytes()))
        return None

    def cut(self) -> None:
        """Ends it for lack of time."""
        warming_s = time.monotonic() - self._launched_at if self.state is TrialState.WARMING else 0
        self._end(Measurement(changes=self.request.changes, was_cut=True, cut_warming_s=warming_s))

    def fail(self, reason: str) -> None:
        self._end(Measurement(changes=self.request.changes, failure=reason))

    def _end(self, aborted: Measurement | None = None) -> None:
        if self.state not in (TrialState.ENDING, TrialState.OVER):
            self._aborted = None if self._file(REPORT).exists() else aborted
            self.state = TrialState.ENDING
            self.kill()

    def _file(self, name: str) -> Path:
        return self.run.folder.path / name

    def _signal(self, name: str) -> None:
        with suppress(OSError):  # Its folder was cleaned away, and it is about to fail.
            self._file(name).touch()

    def _measure(self) -> Measurement:
        (changes, pace), run = self.request, self.run
        if self._aborted:
            changes |= frozenset(in_order(speedups.in_use(run) if pace.choosing else ()))
            return replace(self._aborted, changes=changes, chose=bool(pace.choosing), losses=losses_of(run))
        try:
            report = msgspec.json.decode(self._file(REPORT).read_bytes(), type=TrialReport)
        except (OSError, msgspec.DecodeError):
            report = None
        return measurement.measure_trial(
            changes,
            pace,
            run,
            run.verdict(),
            report,
            start_s=self._start_s,
            weighing=self._weighing(),
            was_enough=self._file(ENOUGH).exists(),
        )
