"""The lifecycle that the trials of `sweep`, `fit` and `tune` share: start, follow, stop and clean up.

Whoever shows a series of trials calls its `poll`, so nothing here blocks.
"""

import os
import shutil
import signal
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import msgspec

from gputui.analysis.compare import goals
from gputui.analysis.compare.goals import Goal
from gputui.analysis.verdict import Verdict
from gputui.config.run_config import Config
from gputui.errors import UsageError
from gputui.recorder import launch, warm
from gputui.runs.run import Run

Result = TypeVar("Result")


class Trial:
    """One run of a series, in a fresh process that dies with this one."""

    def __init__(self, config: Config, options: launch.LaunchOptions) -> None:
        """Raises UsageError if it cannot start."""
        if warm.can_serve(config):
            warm.WARM_WORKER.start()
        self.was_killed = False
        self._is_temporary = options.store is not None
        self._lifeline = launch.Lifeline()
        options = replace(options, notify_of_end="never")
        self.run = Run(launch.start(config, options, lifeline=self._lifeline))

    def has_ended(self) -> bool:
        """Reads what the run has recorded since the last call."""
        self.run.refresh()
        return not self.run.live

    def stop(self, grace_s: float) -> None:
        if grace_s:
            self.run.folder.request_stop(grace_s)
        else:
            self.kill()

    def kill(self) -> None:
        """Gives it no chance to save, as it might write a trial's weights over its real checkpoint."""
        if not self.was_killed:
            self.was_killed = True
            self._lifeline.send(signal.SIGKILL)

    def clean_up(self) -> None:
        if self._is_temporary:
            shutil.rmtree(self.run.folder.path, ignore_errors=True)


class TrialSeries(Generic[Result]):
    """The trials of one command. A subclass chooses them, and makes a Result of each."""

    title = ""
    grace_s: float = 0
    """How long a trial may take to save, when the user stops the series."""

    def __init__(self) -> None:
        self.finished: list[Result] = []
        """Those of the trials that ran to an end, in that order."""
        self.stopped = False
        self.done = False
        self.on_done: Callable[[], None] = lambda: None

    @property
    def running(self) -> Sequence[Trial]:
        raise NotImplementedError

    def stop(self) -> None:
        """Makes the next `poll` end the running trials. A signal can come while one is being started."""
        if not self.done:
            self.stopped = True

    def kill(self) -> None:
        self.grace_s = 0
        self.stop()

    def poll(self) -> None:
        """Follows the running trials, and starts the next. Raises UsageError if one cannot start."""
        if self.done:
            return
        try:
            self._advance()
        except StopIteration:
            self._finish()
            self.on_done()
        except UsageError as error:
            self._fail(error)
            raise

    def _advance(self) -> None:
        """Raises StopIteration when the last trial has ended."""
        raise NotImplementedError

    def _fail(self, error: UsageError) -> None:
        if self.running:
            self.stopped = True
        else:
            self._finish()

    def _finish(self) -> None:
        self.done = True


class TrialSpec(NamedTuple):
    label: str
    config: Config
    options: launch.LaunchOptions = launch.DEFAULT_OPTIONS
    stop_after: int | None = None
    """The steps after which to kill a command that would not end by itself."""


Plan = Generator[TrialSpec, Verdict, None]
"""A generator of trials. It is sent each trial's verdict, and may choose the next by it."""


class SequentialTrials(TrialSeries[Verdict]):
    """Trials that run one after another, and are kept among the user's runs: those of `sweep` and `fit`."""

    total: int | None = None
    by: Goal | None = None
    """What the user has asked to rank them by."""
    notify: str | None = None
    """The line for --notify. It hears of each trial's stalls, but not of their ends."""

    def __init__(self) -> None:
        super().__init__()
        self.id = os.urandom(4).hex()
        self.latest: Run | None = None
        """The trial that has ended last."""
        self._plan = self.plan()
        self._trial: Trial | None = None
        self._stop_after: int | None = None

    def plan(self) -> Plan:
        raise NotImplementedError

    @property
    def running(self) -> Sequence[Trial]:
        return [self._trial] if self._trial else []

    @property
    def current(self) -> Run | None:
        return self._trial.run if self._trial else None

    @property
    def goal(self) -> Goal | None:
        """What to rank by, under the name that the finished trials have for it, if they have one."""
        with suppress(UsageError):
            return self.by and goals.resolve(self.by, self.finished)
        return self.by

    @property
    def goal_problem(self) -> str | None:
        """Why the finished trials cannot be ranked as asked. They go on all the same."""
        try:
            if self.by and any(not verdict.cause for verdict in self.finished):
                goals.resolve(self.by, self.finished)
        except UsageError as error:
            return str(error)
        return None

    def _advance(self) -> None:
        trial = self._trial
        if trial and not trial.has_ended():
            if self._stop_after and trial.run.lead.steps >= self._stop_after:
                trial.kill()
            elif self.stopped:
                trial.stop(self.grace_s)
            return
        verdict = self._collect(trial) if trial else None
        if self.stopped:
            raise StopIteration
        spec = self._plan.send(verdict) if verdict else next(self._plan)
        self._stop_after = spec.stop_after
        config = msgspec.structs.replace(spec.config, notify=self.notify)
        self._trial = Trial(config, replace(spec.options, name=spec.label, sweep=self.id))

    def _collect(self, trial: Trial) -> Verdict:
        verdict = trial.run.verdict()
        self.latest = trial.run
        self._trial = None
        # Stopped by hand, here or with `gputui stop`: half a trial is no measurement.
        if verdict.status == "stopped" and (self.stopped or not trial.was_killed):
            self.stopped = True
        else:
            self.finished.append(verdict)
        return verdict
