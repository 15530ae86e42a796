"""Decides which steps a profiler covers, and moves it along. Whatever goes wrong in one, training goes on."""

from __future__ import annotations

import os
import pkgutil
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from gputui.probe.observers.profiling.tool import SCRIPTS_OWN, Tool, Unavailable
from gputui.probe.transport.sender import ProfileRequest, Send, Sender, profile_options
from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.protocol.notices import Topic
from gputui.protocol.requests import WHOLE_RUN_KINDS, ProfileKind
from gputui.torch_tools.process import rank_and_size

if TYPE_CHECKING:
    import torch

_TOOLS: dict[ProfileKind | None, str] = {
    "torch": "operators:Operators",
    "python": "python_calls:PythonCalls",
    "nvtx": "nvtx:NvtxRanges",
    "nan": "first_nan:FirstNan",
    "memory": "allocations:Allocations",
}
_NEVER = 2**62
_whole_run_tool: Tool | None = None


def start_whole_run_tool(send: Send) -> None:
    """Starts the one that the run asks for. It lasts as long as the process."""
    global _whole_run_tool
    options = profile_options()
    _whole_run_tool = tool = _tool_class(options["kind"])(options, send)
    os.register_at_fork(after_in_child=tool.after_fork)


def _tool_class(kind: ProfileKind | None) -> Callable[..., Tool]:
    found: type[Tool] = pkgutil.resolve_name(f"{__package__}.{_TOOLS[kind]}")
    return found


def shrunk(steps: int, wait: int, warmup: int, active: int) -> tuple[int, int, int]:
    """The wait, warm-up and active steps, shortened until they fit into `steps`."""
    wait, warmup = min(wait, steps), min(warmup, steps)
    while wait + warmup >= max(steps, 1):
        wait, warmup = (wait - 1, warmup) if wait > warmup else (wait, warmup - 1)
    return wait, warmup, min(active, steps - wait - warmup)


class _Window(NamedTuple):
    """The steps after which a profiler does each thing."""

    prepare: int
    record: int
    stop: int
    latest_stop: int
    """For one that needs more time than its active steps take."""


class ProfileSchedule:
    """A clock's StepProfiler. It answers the sender's requests, one at a time."""

    def __init__(self, sender: Sender, device: torch.device | None, planned: int | None = None) -> None:
        """`planned` is how many steps are expected in all."""
        self._sender, self._device, self._planned = sender, device, planned
        self._tool: Tool | None = None
        self._window = _Window(0, 0, 0, 0)
        self._recording_since: float | None = None
        self._has_just_stopped = False

    @property
    def is_active(self) -> bool:
        return bool(self._tool or self._has_just_stopped or self._sender.profile_request)

    def step_ended(self, step: int) -> bool:
        if self._has_just_stopped:  # Writing the results has slowed the step after the last one.
            self._has_just_stopped = False
            return True
        if self._tool is None and (request := self._sender.profile_request):
            self._sender.profile_request = None
            self._start(request, step)
        if (tool := self._tool) is None:
            return False
        if tool is _whole_run_tool:
            tool.next_step(step + 1)
            return True
        self._safely(self._advance, tool, step)
        return step > self._window.prepare

    def phase_begins(self, name: str) -> None:
        if self._tool:
            self._safely(self._tool.begin, name)

    def give_way(self) -> None:
        if self._tool and self._tool.holds_torchs_profiler:
            self._abandon(self._tool, Unavailable(SCRIPTS_OWN))

    def after_fork(self) -> None:
        if self._tool:
            self._tool.after_fork()

    def close(self, step: int) -> None:
        if (tool := self._tool) is None:
            return
        if tool is _whole_run_tool:
            self._safely(tool.run_ends)
            self._sender.profile_request = "planned"  # For the next clock, if the process trains again.
        elif step <= self._window.record:
            why = "the run ended before it could start. Lower profile.wait, or give --steps"
            self._abandon(tool, Unavailable(why))
        else:
            self._safely(self._deliver, tool, step)

    def _start(self, request: ProfileRequest, done: int) -> None:
        options = profile_options()
        kind = options["kind"] if request == "planned" else request
        if kind in WHOLE_RUN_KINDS:
            self._tool = _whole_run_tool
        elif kind and not (kind == "python" and rank_and_size()[0]):
            self._window = self._plan(kind, done, at_start=request == "planned")
            self._recording_since = None
            try:
                self._tool = _tool_class(kind)(self._device, options)
            except Exception as error:
                self._say_why_not(kind, error)

    def _plan(self, kind: ProfileKind, done: int, *, at_start: bool) -> _Window:
        options = profile_options()
        planned = self._planned or options["steps"]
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
                self._sender.notice(Topic.PROFILE_CUT, words.format(*fitting))
            wait, warmup, active = fitting
            if options["at_end"] and at_start:
                wait = left - warmup - active
        start = done + wait
        latest = _NEVER if left is None else start + (left - wait) // 2
        return _Window(start, start + warmup, start + warmup + active, latest)

    def _advance(self, tool: Tool, step: int) -> None:
        window = self._window
        if step == window.prepare:
            tool.prepare()
        if step == window.record:
            tool.record(step + 1)
            self._recording_since = time.monotonic()
        elif self._recording_since is not None:
            enough = time.monotonic() - self._recording_since >= tool.shortest_s
            if step >= window.stop and (enough or step >= window.latest_stop):
                self._deliver(tool, step)
            else:
                tool.next_step(step + 1)

    def _deliver(self, tool: Tool, step: int) -> None:
        first, steps = self._window.record + 1, step - self._window.record
        self._sender.send(
            "profile", kind=tool.kind, first_step=first, steps=steps, **tool.finish(first, steps)
        )
        self._tool = None
        self._has_just_stopped = True

    def _safely(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except Exception as error:
            if self._tool:
                self._abandon(self._tool, error)

    def _abandon(self, tool: Tool, error: Exception) -> None:
        self._tool = None
        self._has_just_stopped = True
        with suppress(Exception):
            tool.stop()
        self._say_why_not(tool.kind, error)

    def _say_why_not(self, kind: ProfileKind, error: Exception) -> None:
        why = str(error) if isinstance(error, Unavailable) else one_line(error)
        self._sender.notice(Topic.NO_PROFILE, f"There is no {kind} profile: {why}.")
        reraise_if_the_scripts(error)
