"""Says which speed-ups are on at this moment, and tells the user what becomes of each."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic
from gputui.protocol.speedups import SpeedUp, in_order

_SHARE_FOR_RECHECKS = 0.002
"""Of the run's time, for each kind of check that is repeated. There are fewer than five kinds."""

Notify = Callable[[Topic, str], None]
"""Gives the user a notice."""


class WatchedJob(NamedTuple):
    """All that the speed-ups need of whoever watches the job. None of these raises."""

    notice: Notify
    facts: Callable[[Facts], None]
    steps_made: Callable[[], int]
    leave_step_untimed: Callable[[], None] = lambda: None


class Switchboard:
    """A speed-up asks `is_on` whenever it is about to act, as the answer may change between any two steps."""

    def __init__(self, wanted: Iterable[SpeedUp], job: WatchedJob, *, is_auto: bool = False) -> None:
        self.job, self.is_auto = job, is_auto
        self.wanted = set(wanted)
        """Those that were asked for, and have not been turned off."""
        self.paused: set[SpeedUp] = set()
        """Those that stand aside for now, so that the job can be timed without them."""
        self.in_use: set[SpeedUp] = set()
        self.applicable: set[SpeedUp] = set()
        self.reasons: dict[SpeedUp, str] = {}
        """The first reason why each could not be applied to something."""
        self.is_step_untimed = False
        """Whether the step under way has had work that is no measure of the others."""
        self._first_steps: dict[str, int] = {}
        self._checks = 0

    def is_on(self, speedup: SpeedUp) -> bool:
        return speedup in self.wanted and speedup not in self.paused

    def fits(self, speedup: SpeedUp, why_not: str | None) -> bool:
        """Notes whether it applies to something that the script uses, even if it is not wanted."""
        if why_not is None:
            self.applicable.add(speedup)
        else:
            self.reasons.setdefault(speedup, why_not)
        return why_not is None

    def use(self, speedup: SpeedUp) -> None:
        """Call it when a speed-up acts. Only the first time costs anything."""
        if speedup not in self.in_use:
            self.in_use.add(speedup)
            self._first_steps.setdefault(str(speedup), self.job.steps_made() + 1)
            self.say_what_is_in_use()

    def turn_off(self, speedup: SpeedUp, reason: str) -> None:
        """For the rest of the run."""
        if speedup in self.wanted:
            self.wanted.remove(speedup)
            self.in_use.discard(speedup)
            self.say_what_is_in_use()
            self.notify(speedup, f"was turned off at step {self.job.steps_made() + 1:,}: {reason}")

    def notify(self, speedup: SpeedUp, words: str) -> None:
        self.job.notice(Topic.SPEEDUP_NOT_APPLIED, f"{speedup} {words}.")

    def matched(self) -> None:
        """Counts a comparison of outputs and gradients that has come out well."""
        self._checks += 1
        self.job.facts(Facts(speedup_checks=self._checks))

    def leave_step_untimed(self) -> None:
        """For a step with work that is done once: a check, a capture, or filling a cache."""
        self.is_step_untimed = True
        self.job.leave_step_untimed()

    def say_what_is_in_use(self) -> None:
        names = [str(speedup) for speedup in in_order(self.in_use)]
        self.job.facts(Facts(speedups=names, speedup_steps=dict(self._first_steps)))


class RecheckTimer:
    """Spaces out the repeats of a check, so that they take a small share of the run's time."""

    def __init__(self) -> None:
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    @contextmanager
    def checking(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            now = time.monotonic()
            self._due_at = now + (now - began) / _SHARE_FOR_RECHECKS
