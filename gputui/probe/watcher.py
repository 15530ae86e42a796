"""The probe's state in a watched script. Whatever goes wrong in it, the script goes on."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import platform
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar, cast

from gputui.probe import failure, link
from gputui.probe.clock import StepClock
from gputui.probe.rounds import Rounds
from gputui.probe.sender import Sender

Function = TypeVar("Function", bound=Callable[..., Any])
_inherited: list[Rounds | None] = []
# Not even when the interpreter shuts down may these be freed.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_inherited))


def guarded(function: Function) -> Function:
    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if watcher.off:
            return None
        try:
            return function(*arguments)
        except Exception as error:
            watcher.turn_off(error)
            return None

    return cast(Function, call)


class Watcher:
    def __init__(self) -> None:
        self.before_finish: Callable[[], None] = lambda: None
        self.reset()

    def reset(self) -> None:
        self.off = False
        self.capturing = False
        """Whether a CUDA graph is being captured, when nothing may be launched."""
        self.manual = False
        """Whether the script ends its own steps."""
        self.rounds: Rounds | None = None
        self.device: Any = None
        self.ready_at = time.perf_counter()
        """The latest sign of setting up, from which step 1 is timed."""
        self._sender: Sender | None = None
        self.early: dict[str, float] = {}
        """What was logged before the first step."""

    def after_fork(self) -> None:
        """A child has none of its parent's threads. And freeing a CUDA event there would abort it."""
        _inherited.append(self.rounds)
        if self.rounds and self.rounds.clock.session:
            self.rounds.clock.session.tool.after_fork()
        self.reset()

    def start(self, device: Any) -> Rounds | None:
        """At the first sign of training, so that launchers and helpers stay quiet."""
        if link.in_data_worker():
            self.off = True
            return None
        lead_in_ms = 1000 * (time.perf_counter() - self.ready_at)
        sender = self._connected()
        earlier_steps = link.claim_rank(sender)
        if earlier_steps is None:
            sender.notice(
                "probe", "Several processes train at once as one rank, and only the first is recorded."
            )
            self.off = True
            return None
        return self._start_on(device, earlier_steps, lead_in_ms)

    def move(self, device: Any) -> Rounds | None:
        """After a trial on the CPU, whose clock would wait for the GPU to read each loss."""
        if self.rounds is None or self._on_gpu or self.rounds.backward_passes:
            return self.rounds
        self.rounds.finish(patience_s=0)
        return self._start_on(device, self.rounds.clock.steps, 0)

    def _start_on(self, device: Any, earlier_steps: int, lead_in_ms: float) -> Rounds:
        self.device, sender = device, self._connected()
        if device is None:
            found = {
                "kind": "unknown",
                "name": "",
                "python": platform.python_version(),
                "host": platform.node(),
            }
        else:
            from gputui.probe.device import describe

            found = describe(device)
        sender.send("device", **found, world_size=link.rank_and_size()[1])
        sender.stage("training")
        self.rounds = Rounds(sender, StepClock(sender, device, earlier_steps), lead_in_ms)
        self.rounds.values.update(self.early)
        return self.rounds

    def scalar(self, value: Any) -> Any:
        """A float, or a copy on the device: reading it would wait, and the script may change the original."""
        if not hasattr(value, "is_cpu"):
            return float(value)
        if value.is_cpu or value.device != self.device:
            return (
                float(value.item())
                if value.is_cpu or not self._on_gpu
                else self.scalar(value.to(self.device))
            )
        value = value.detach()
        return value.reshape(()).clone() if value.dim() else value.clone()

    def facts(self, **facts: Any) -> None:
        self._connected().facts(**facts)

    def notice(self, topic: str, text: str) -> None:
        self._connected().notice(topic, text)

    def turn_off(self, error: BaseException) -> None:
        self.off = True
        with suppress(Exception):
            self.notice(
                "probe", f"The probe turned itself off, and training went on: {failure.one_line(error)}."
            )

    def report(self, error: BaseException) -> None:
        with suppress(Exception):
            sender = link.connect()
            sender.send("failure", **failure.describe(error, failure.is_users))
            sender.close()

    def finish(self, patience_s: float = 60) -> None:
        if self.rounds and not self.off and threading.current_thread() is threading.main_thread():
            self.before_finish()
            with suppress(Exception):
                # After an exception the device may be stuck in a collective.
                self.rounds.finish(2 if hasattr(sys, "last_value") else patience_s)
        self.off = True
        if self._sender:
            self._sender.close()

    @property
    def _on_gpu(self) -> bool:
        return self.device is not None and self.device.type != "cpu"

    def _connected(self) -> Sender:
        if self._sender is None:
            self._sender = link.connect()
            atexit.register(self.finish)
            # A process that multiprocessing has forked runs no atexit functions.
            if util := sys.modules.get("multiprocessing.util"):
                util.Finalize(None, self.finish, exitpriority=100)
            self._finish_before_os_exit()
        return self._sender

    def _finish_before_os_exit(self) -> None:
        leave = os._exit

        @functools.wraps(leave)
        def finish_and_leave(status: int) -> NoReturn:
            try:
                self.finish(patience_s=2)
            finally:
                leave(status)

        os._exit = finish_and_leave


watcher = Watcher()
os.register_at_fork(after_in_child=watcher.after_fork)
