"""Running trials one after another. Whoever shows them calls `poll`, so nothing here blocks."""

import os
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from gputui.analysis.compare import goals
from gputui.analysis.compare.goals import Goal
from gputui.analysis.verdict import Verdict
from gputui.config.run_config import Config
from gputui.errors import UsageError
from gputui.protocol.trials import TrialOptions
from gputui.recorder import launch, warm
from gputui.runs.folder import DEFAULT_GRACE_S
from gputui.runs.run import Run


@dataclass(frozen=True)
class Trial:
    label: str
    config: Config
    cwd: str | None = None
    stop_after: int | None = None
    """The steps after which to kill a command that would not end by itself."""
    variables: dict[str, str] | None = None
    """The stored variables of the run that it repeats."""
    orders: TrialOptions | None = None
    """For a command whose writes are to be kept from the user's files, and thrown away."""


Plan = Generator[Trial, Verdict, None]
"""A generator of trials. It is sent each trial's verdict, and may choose the next by it."""


class Trials:
    title = ""
    total: int | None = None
    grace_s = DEFAULT_GRACE_S
    """How long the trial under way may take to save, when the user stops the trials."""
    by: Goal | None = None
    """What the user has asked to rank them by."""
    notify: str | None = None
    """The line for --notify. It hears of each trial's stalls, but not of their ends."""

    def __init__(self) -> None:
        self.id = os.urandom(4).hex()
        self.finished: list[Verdict] = []
        self.current: Run | None = None
        self.latest: Run | None = None
        """The trial that has ended last."""
        self.stopped = False
        self.done = False
        self.on_done: Callable[[], None] = lambda: None
        self._plan = self.plan()
        self._trial: Trial | None = None
        self._cut_short = False

    def plan(self) -> Plan:
        raise NotImplementedError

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

    def stop(self) -> None:
        """Makes the next `poll` end the trial under way. The finished ones are kept."""
        self.stopped = True  # Only noted, as a signal can come while a trial is being started.

    def kill(self) -> None:
        self.stopped, self.grace_s = True, 0

    def poll(self) -> None:
        """Looks at the trial under way and, if it has ended, starts the next."""
        verdict = None
        if self.done:
            return
        if (run := self.current) and self._trial:
            run.refresh()
            if run.live:
                if self._trial.stop_after and run.lead.steps >= self._trial.stop_after:
                    self._cut_short = True
                if self.stopped or self._cut_short:
                    # A script that could save would write a trial's weights over its real checkpoint.
                    run.folder.request_stop(0 if self._cut_short else self.grace_s)
                return
            verdict, self.latest, self.current = run.verdict(), run, None
            # Stopped by hand, here or with `gputui stop`: half a trial is no measurement.
            if verdict.status == "stopped" and not self._cut_short:
                self.stopped = True
            if not (self.stopped and verdict.status == "stopped"):
                self.finished.append(verdict)
        trial = self._next_trial(verdict)
        self._trial, self._cut_short, self.done = trial, False, True
        if trial:
            placement = launch.Placement(
                trial.label,
                cwd=trial.cwd,
                sweep=self.id,
                variables=trial.variables,
                notify_of_end="never",
                trial=trial.orders,
            )
            if warm.can_serve(trial.config):
                warm.WARM_WORKER.start()
            folder = launch.start(
                replace(trial.config, notify=self.notify), placement, lifeline=launch.Lifeline()
            )
            self.current, self.done = Run(folder), False
        else:
            self.on_done()

    def _next_trial(self, verdict: Verdict | None) -> Trial | None:
        """Tells the plan how the last trial went, and takes its next one."""
        if self.stopped:
            return None
        try:
            return self._plan.send(verdict) if verdict else next(self._plan)
        except StopIteration:
            return None
