"""Collects what asks a run to stop: its folder's stop file, and signals from the viewer or a scheduler."""

import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from gputui import events
from gputui.errors import UsageError
from gputui.runs.folder import DEFAULT_GRACE_S, RunFolder

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SCHEDULERS_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_SAME_MOMENT_S = 0.2
"""A scheduler signals all of a job's processes within this time."""


class StopRequest:
    """Whether the job must end, and by when."""

    def __init__(
        self, folder: RunFolder, node: int, add: Callable[[events.Record], None], now: Callable[[], float]
    ) -> None:
        self.asked = False
        self.kill_at = math.inf
        self._folder, self._node, self._add, self._now = folder, node, add, now
        self._graces: set[float] = set()

    def poll(self) -> None:
        """Reads the requests in the run folder. A new grace counts from now, and replaces the last."""
        if self._folder.stop_requested() and (new := self._folder.requested_graces() - self._graces):
            self._begin(new)

    def request(self, grace_s: float) -> None:
        """Stops this node's job, and asks the other nodes to stop too."""
        with suppress(UsageError):
            self._folder.request_stop(grace_s)
        if grace_s not in self._graces:
            self._begin({grace_s})

    def give_up(self, grace_s: float) -> None:
        """Ends a job that is of no more use, although the user has not asked for that."""
        self.asked = True
        self.kill_at = min(self.kill_at, self._now() + grace_s)

    def _begin(self, graces: set[float]) -> None:
        self._graces |= graces
        grace_s = min(graces)
        self.asked = True
        self.kill_at = self._now() + grace_s
        self._add(events.Stopping(t=time.time(), node=self._node, grace_s=grace_s))


class SignalQueue:
    """Takes in the signals that a headless viewer passes on, and those that the recorder itself gets."""

    def __init__(self, lifeline: int | None, stop: StopRequest, *, for_a_command: bool) -> None:
        """Only a user's command gets the viewer's signals. They stop any other run."""
        self._for_a_command = for_a_command
        self.lifeline = lifeline
        """The pipe from the viewer, for as long as that lives."""
        self._stop = stop
        self._from_viewer: list[tuple[int, float]] = []
        self._own: dict[int, float] = {}
        for number in {*ENDING_SIGNALS, *_SCHEDULERS_SIGNALS}:
            # Under nohup, the command must inherit that SIGHUP is ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda caught, _: self._own.setdefault(caught, time.monotonic()))

    @property
    def is_pending(self) -> bool:
        return bool(self._from_viewer or self._own)

    def read_lifeline(self) -> None:
        numbers = os.read(self.lifeline, 256) if self.lifeline is not None else b""
        if not numbers:
            self.lifeline = None
        if not numbers or signal.SIGKILL in numbers:
            self._stop.request(0)
        elif not self._for_a_command:
            self._stop.request(DEFAULT_GRACE_S)
        else:
            self._from_viewer += [(number, time.monotonic()) for number in numbers]

    def take(self) -> list[tuple[int, bool]]:
        """The signals for the command, and for each whether a scheduler has already sent it to everything."""
        settled_at = time.monotonic() - _SAME_MOMENT_S
        due: list[tuple[int, bool]] = []
        while self._from_viewer:
            number, came_at = self._from_viewer[0]
            if number in _SCHEDULERS_SIGNALS and came_at > settled_at:
                return due
            del self._from_viewer[0]
            due.append((number, self._own.pop(number, None) is not None))
        for number, came_at in list(self._own.items()):
            if came_at < settled_at:
                del self._own[number]
                if number in ENDING_SIGNALS:
                    self._stop.request(DEFAULT_GRACE_S)
        return due
