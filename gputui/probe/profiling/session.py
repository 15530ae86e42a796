"""Which steps a profiler covers. Whatever goes wrong in it, training goes on."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gputui.probe import failure, link
from gputui.probe.profiling.tool import SCRIPTS_OWN, Tool, Unavailable
from gputui.probe.sender import ProfileRequest, Sender, profile_options
from gputui.protocol.notices import Topic
from gputui.protocol.requests import WHOLE_RUN_KINDS, ProfileKind

if TYPE_CHECKING:
    from gputui.probe.profiling.whole_run import Vigil

_NEVER = 2**62


def shrunk(steps: int, wait: int, warmup: int, active: int) -> tuple[int, int, int]:
    """The wait, warm-up and active steps, shortened until they fit into `steps`."""
    wait, warmup = min(wait, steps), min(warmup, steps)
    while wait + warmup >= max(steps, 1):
        wait, warmup = (wait - 1, warmup) if wait > warmup else (wait, warmup - 1)
    return wait, warmup, min(active, steps - wait - warmup)


def start(
    request: ProfileRequest, sender: Sender, device: Any, done: int, planned: int | None
) -> Session | None:
    """Schedules a profile, `done` steps into a run of `planned`. Returns None if this rank takes none."""
    options = profile_options()
    at_start = request == "planned"
    kind = options["kind"] if request == "planned" else request
    if kind is None or (kind == "python" and link.rank_and_size()[0]):
        return None
    if kind in WHOLE_RUN_KINDS:
        from gputui.probe.profiling.whole_run import Vigil

        return WholeRunSession(Vigil.running, sender) if Vigil.running else None
    planned = planned or options["steps"]
    left = planned - done if planned and planned > done else None
    wait = options["wait"] if at_start else 0
    warmup = options["warmup"] if kind == "torch" else 0
    active = options["active"]
    if kind == "nvtx" and at_start:
        wait, active = 0, _NEVER
    elif left is not None:
        fitting = shrunk(left, wait, warmup, active)
        if fitting != (wait, warmup, active):
            words = "The profile was cut to fit the run: wait {}, warm-up {}, active {}."
            sender.notice(Topic.PROFILE_CUT, words.format(*fitting))
        wait, warmup, active = fitting
        if options["at_end"] and at_start:
            wait = left - warmup - active
    try:
        tool = _tool(kind)(device, options)
    except Exception as error:
        _give_up(sender, kind, error)
        return None
    latest = _NEVER if left is None else done + wait + (left - wait) // 2
    return Session(tool, sender, done + wait, warmup, active, latest)


def _tool(kind: ProfileKind) -> type[Tool]:
    if kind == "python":
        from gputui.probe.profiling.calls import Calls

        return Calls
    if kind == "nvtx":
        from gputui.probe.profiling.ranges import Ranges

        return Ranges
    from gputui.probe.profiling.operators import Operators

    return Operators


class Session:
    def __init__(self, tool: Tool, sender: Sender, after: int, warmup: int, active: int, latest: int) -> None:
        """Starts after step `after`.

        A tool that needs more time may go past its active steps, up to `latest`.
        """
        self.tool = tool
        self.over = False
        self._sender = sender
        self._prepare_after, self._record_after, self._latest = after, after + warmup, latest
        self._stop_after = after + warmup + active
        self._recording_since: float | None = None
        self._stopped = False

    def step_ended(self, step: int) -> bool:
        """Moves the profiler on, and says whether it has touched that step.

        Writing the results slows the step after the last one, so that counts as touched too.
        """
        if self._stopped:
            self.over = True
            return True
        try:
            if step == self._prepare_after:
                self.tool.prepare()
            if step == self._record_after:
                self.tool.record(step + 1)
                self._recording_since = time.monotonic()
            elif self._recording_since is not None:
                enough = time.monotonic() - self._recording_since >= self.tool.shortest_s
                if step >= self._stop_after and (enough or step >= self._latest):
                    self._deliver(step)
                else:
                    self.tool.next_step(step + 1)
        except Exception as error:
            self._abandon(error)
        return step > self._prepare_after

    def give_way(self) -> None:
        """Ends the session, if it holds the profiler that the script is about to start."""
        if self.tool.holds_torchs_profiler:
            self._abandon(Unavailable(SCRIPTS_OWN))

    def close(self, step: int) -> None:
        """Delivers whatever has been recorded, at the end of the run."""
        if self._stopped:
            return
        try:
            if step <= self._record_after:
                raise Unavailable("the run ended before it could start. Lower profile.wait, or give --steps")
            self._deliver(step)
        except Exception as error:
            self._abandon(error)

    def _deliver(self, step: int) -> None:
        self._stopped = True
        first, steps = self._record_after + 1, step - self._record_after
        found = self.tool.finish(first, steps)
        self._sender.send("profile", kind=self.tool.kind, first_step=first, steps=steps, **found)

    def _abandon(self, error: Exception) -> None:
        self._stopped = True
        with suppress(Exception):
            self.tool.stop()
        _give_up(self._sender, self.tool.kind, error)


class WholeRunSession(Session):
    """Tells a profiler that is already running of the steps, all of which it slows."""

    def __init__(self, vigil: Vigil, sender: Sender) -> None:
        super().__init__(vigil, sender, 0, 0, _NEVER, _NEVER)
        self._vigil = vigil

    def step_ended(self, step: int) -> bool:
        self._vigil.step = step + 1
        return True

    def close(self, step: int) -> None:
        self._vigil.run_ends()
        self._sender.profile_request = "planned"  # For the next clock, if the process trains again.


def _give_up(sender: Sender, kind: ProfileKind, error: Exception) -> None:
    why = str(error) if isinstance(error, Unavailable) else failure.one_line(error)
    sender.notice(Topic.NO_PROFILE, f"There is no {kind} profile: {why}.")
