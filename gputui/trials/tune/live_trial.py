"""One trial's process, from its launch to its measurement."""

import signal
import time
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

import msgspec

from gputui.analysis.tuning.measurement import NEEDS_TORCH, Measurement, losses_of, measured
from gputui.config.run_config import Config
from gputui.protocol.notices import Topic
from gputui.protocol.series import StepSeries
from gputui.protocol.speedups import in_order
from gputui.protocol.trials import FINISHED, GO, REPORT, WAITING, TrialOptions, TrialReport
from gputui.recorder import launch
from gputui.runs.run import Run
from gputui.trials.tune.bench import TrialRequest

_SIGNS_OF_NO_PROBE = (Topic.PROBE_ABSENT, Topic.PROBE_OFF)
_LOOK_EVERY_S = 2.0
_RUNAWAY_STEPS = 500
"""A trial that has so many losses and still does not wait for its turn is never going to."""


class TrialState(Enum):
    WARMING = auto()
    WAITING = auto()
    TIMED = auto()
    ENDING = auto()
    OVER = auto()


class LiveTrial:
    def __init__(
        self, request: TrialRequest, config: Config, place: launch.Placement, *, has_company: bool
    ) -> None:
        self.request, self.has_company = request, has_company
        self.state = TrialState.WARMING
        self.measurement: Measurement | None = None
        self.longest_quiet_s = 0.0
        """The longest that it has gone without a step, other than waiting for its turn."""
        self._launched_at = self._moved_at = self._looked_at = time.monotonic()
        self._start_s, self._steps = 0.0, 0
        self._failure: str | None = None
        self._was_cut, self._cut_warming_s = False, 0.0
        speedups = [str(one) for one in in_order(request.changes)]
        placement = launch.Placement(
            cwd=place.cwd,
            variables=place.variables,
            store=place.store,
            trial=(place.trial or TrialOptions())._replace(pace=request.pace),
        )
        config = msgspec.structs.replace(config, speedups=speedups)
        self._lifeline = launch.Lifeline()
        self.run = Run(launch.start(config, placement, lifeline=self._lifeline))

    @property
    def quiet_s(self) -> float:
        is_working = self.state in (TrialState.WARMING, TrialState.TIMED)
        return time.monotonic() - self._moved_at if is_working else 0

    def poll(self) -> None:
        if self.state is TrialState.OVER or (self.state is TrialState.WAITING and self._is_left_alone()):
            return
        self.run.refresh()
        self.longest_quiet_s = max(self.longest_quiet_s, self.quiet_s)
        if self.run.steps_made != self._steps:
            self._steps, self._moved_at = self.run.steps_made, time.monotonic()
        if not self.run.live:
            self.measurement, self.state = self._measure(), TrialState.OVER
        elif notice := next((one for one in self.run.notices if one.topic in _SIGNS_OF_NO_PROBE), None):
            self.fail(notice.text)
        elif self.state is TrialState.WARMING and self._file(WAITING).exists():
            self.state, self._start_s = TrialState.WAITING, time.monotonic() - self._launched_at
        elif self.state is TrialState.WARMING and len(self.run.lead.series[StepSeries.LOSS]) > _RUNAWAY_STEPS:
            self.fail(NEEDS_TORCH)
        elif self.state is TrialState.TIMED and self._file(FINISHED).exists():
            self._end()

    def _is_left_alone(self) -> bool:
        """Another trial is being timed, so this one is only looked at now and then."""
        if time.monotonic() - self._looked_at < _LOOK_EVERY_S:
            return True
        self._looked_at = time.monotonic()
        return False

    def release(self) -> None:
        """Gives it its turn."""
        with suppress(OSError):  # Its folder was cleaned away, and it is about to fail.
            self._file(GO).touch()
        self.state, self._moved_at = TrialState.TIMED, time.monotonic()

    def cut(self) -> None:
        """Ends it for lack of time."""
        if self.state not in (TrialState.ENDING, TrialState.OVER):
            self._was_cut = True
            if self.state is TrialState.WARMING:
                self._cut_warming_s = time.monotonic() - self._launched_at
            self._end()

    def fail(self, reason: str) -> None:
        if self.state not in (TrialState.ENDING, TrialState.OVER):
            self._failure = reason
            self._end()

    def _end(self) -> None:
        self._lifeline.send(signal.SIGKILL)
        self.state = TrialState.ENDING

    def _file(self, name: str) -> Path:
        return self.run.folder.path / name

    def _measure(self) -> Measurement:
        changes, run = self.request.changes, self.run
        if self._was_cut or self._failure:
            return Measurement(
                changes=changes,
                was_cut=self._was_cut,
                cut_warming_s=self._cut_warming_s,
                failure=self._failure,
                losses=losses_of(run),
            )
        try:
            report = msgspec.json.decode(self._file(REPORT).read_bytes(), type=TrialReport)
        except (OSError, msgspec.DecodeError):
            report = None
        return measured(changes, self.request.pace, run, run.verdict(), report, self._start_s)
