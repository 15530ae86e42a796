"""A trial of `tune`: it warms up, waits for its turn, is timed, and gives a Measurement."""

import time
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

import msgspec

from gputui.analysis.tuning.measurement import NEEDS_TORCH, Measurement, losses_of, measure_trial
from gputui.config.run_config import Config
from gputui.protocol.notices import Topic
from gputui.protocol.series import StepSeries
from gputui.protocol.speedups import in_order
from gputui.protocol.trials import FINISHED, GO, REPORT, WAITING, TrialOptions, TrialReport
from gputui.recorder import launch
from gputui.trials.lifecycle import Trial
from gputui.trials.tune.budget import TrialRequest

_SIGNS_OF_NO_PROBE = (Topic.PROBE_ABSENT, Topic.PROBE_OFF)
_WAITING_POLL_S = 2.0
_RUNAWAY_STEPS = 500
"""A trial that has so many losses and still does not wait for its turn is never going to."""


class TrialState(Enum):
    WARMING = auto()
    WAITING = auto()
    TIMED = auto()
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
        self._launched_at = self._moved_at = self._polled_at = time.monotonic()
        self._start_s, self._steps = 0.0, 0
        self._aborted: Measurement | None = None
        """Its measurement, but for the losses, if it was cut or has failed."""
        config = msgspec.structs.replace(config, speedups=[str(name) for name in in_order(request.changes)])
        paced = (options.trial or TrialOptions())._replace(pace=request.pace)
        super().__init__(config, replace(options, trial=paced))

    @property
    def idle_s(self) -> float:
        is_working = self.state in (TrialState.WARMING, TrialState.TIMED)
        return time.monotonic() - self._moved_at if is_working else 0

    def poll(self) -> None:
        if self.state is TrialState.OVER or (self.state is TrialState.WAITING and self._skips_this_poll()):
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
        elif self.state is TrialState.TIMED and self._file(FINISHED).exists():
            self._end()

    def _skips_this_poll(self) -> bool:
        """Another trial is being timed, so this one is only polled now and then."""
        if time.monotonic() - self._polled_at < _WAITING_POLL_S:
            return True
        self._polled_at = time.monotonic()
        return False

    def release(self) -> None:
        """Gives it its turn."""
        with suppress(OSError):  # Its folder was cleaned away, and it is about to fail.
            self._file(GO).touch()
        self.state = TrialState.TIMED
        self._moved_at = time.monotonic()

    def cut(self) -> None:
        """Ends it for lack of time."""
        warming_s = time.monotonic() - self._launched_at if self.state is TrialState.WARMING else 0
        self._end(Measurement(changes=self.request.changes, was_cut=True, cut_warming_s=warming_s))

    def fail(self, reason: str) -> None:
        self._end(Measurement(changes=self.request.changes, failure=reason))

    def _end(self, aborted: Measurement | None = None) -> None:
        if self.state not in (TrialState.ENDING, TrialState.OVER):
            self._aborted = aborted
            self.state = TrialState.ENDING
            self.kill()

    def _file(self, name: str) -> Path:
        return self.run.folder.path / name

    def _measure(self) -> Measurement:
        changes, run = self.request.changes, self.run
        if self._aborted:
            return replace(self._aborted, losses=losses_of(run))
        try:
            report = msgspec.json.decode(self._file(REPORT).read_bytes(), type=TrialReport)
        except (OSError, msgspec.DecodeError):
            report = None
        return measure_trial(changes, self.request.pace, run, run.verdict(), report, self._start_s)
