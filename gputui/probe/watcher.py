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
from gputui.probe.sender import Sender, StepValues
from gputui.probe.steps.clock import StepClock
from gputui.probe.steps.tracker import StepTracker
from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic
from gputui.protocol.stages import StageName

Function = TypeVar("Function", bound=Callable[..., Any])
_inherited: list[StepTracker | None] = []
"""The trackers that a forked child has inherited. Freeing their CUDA events would abort it."""
# An extra reference keeps them through the interpreter's shutdown too.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_inherited))


def guarded(function: Function) -> Function:
    """Makes a function do nothing once the probe is off, and turn the probe off if it raises."""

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
        self.broken = False
        """Whether an error has turned the probe off. It then stays off in forked children too."""
        self.optimizer_count = 0
        self.reset()

    def reset(self) -> None:
        self.off = self.broken
        self.capturing = False
        """Whether a CUDA graph is being captured, when nothing may be launched."""
        self.manual = False
        """Whether the script ends its own steps."""
        self.tracker: StepTracker | None = None
        self.device: Any = None
        self.ready_at = time.perf_counter()
        """The time of the latest sign of setting up. Step 1 is timed from it."""
        self._sender: Sender | None = None
        self.logged_early: StepValues = {}
        """What was logged before the first step."""

    def after_fork(self) -> None:
        """Starts afresh in a child. The parent's tracker is kept, as freeing CUDA events would abort it."""
        _inherited.append(self.tracker)
        if self.tracker and self.tracker.clock.profile_session:
            self.tracker.clock.profile_session.tool.after_fork()
        self.reset()

    def start(self, device: Any) -> StepTracker | None:
        """Starts recording, at the first sign of training, so that launchers and helpers stay quiet."""
        if link.in_data_worker():
            self.off = True
            return None
        lead_in_ms = 1000 * (time.perf_counter() - self.ready_at)
        sender = self._connected()
        earlier_steps = link.claim_rank(sender)
        if earlier_steps is None:
            sender.notice(
                Topic.PROBE_OFF,
                "Several processes train at once as one rank, and only the first is recorded.",
            )
            self.off = True
            return None
        return self._start_on(device, earlier_steps, lead_in_ms)

    def move(self, device: Any) -> StepTracker | None:
        """Moves to a GPU after a trial on the CPU, whose clock would wait for the GPU to read each loss."""
        if self.tracker is None or self._on_gpu or self.tracker.backward_passes:
            return self.tracker
        self.tracker.finish(patience_s=0)
        return self._start_on(device, self.tracker.clock.steps, 0)

    def _start_on(self, device: Any, earlier_steps: int, lead_in_ms: float) -> StepTracker:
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
        sender.stage(StageName.TRAINING)
        self.tracker = StepTracker(sender, StepClock(sender, device, earlier_steps), lead_in_ms)
        self.tracker.values.update(self.logged_early)
        return self.tracker

    def scalar(self, value: Any) -> Any:
        """A value as a float or, on a GPU, as a copy there.

        Reading it would make the host wait, and the script may change the original.
        """
        if not hasattr(value, "is_cpu"):
            return float(value)
        if value.is_cpu or not self._on_gpu:
            return float(value.item())
        if value.device != self.device:
            value = value.to(self.device)
        value = value.detach()
        return value.reshape(()).clone() if value.dim() else value.clone()

    def facts(self, facts: Facts) -> None:
        self._connected().facts(facts)

    def notice(self, topic: Topic, text: str) -> None:
        self._connected().notice(topic, text)

    def turn_off(self, error: BaseException) -> None:
        """Stops recording for good, and says why. The hooks take themselves off at the next backward pass."""
        self.off = self.broken = True
        self._say_off(f"The probe turned itself off, and training went on: {failure.one_line(error)}.")

    def report_no_hooks(self, error: BaseException) -> None:
        """Says that the hooks could not be installed. `gputui.log` and `gputui.step` need none, and go on."""
        self._say_off(f"The probe is off, as it cannot hook into this torch: {failure.one_line(error)}.")

    def _say_off(self, words: str) -> None:
        if self._sender:
            self._sender.notice(Topic.PROBE_OFF, words)
        else:
            self._send_apart(lambda sender: sender.notice(Topic.PROBE_OFF, words))

    def report_failure(self, error: BaseException) -> None:
        self._send_apart(lambda sender: sender.failure(failure.describe(error)))

    def _send_apart(self, send: Callable[[Sender], None]) -> None:
        """Sends on a connection of its own, which leaves no thread or exit handler behind."""
        with suppress(Exception):
            sender = link.connect()
            try:
                send(sender)
            finally:
                sender.close()

    def finish(self, patience_s: float = 60) -> None:
        """Sends what is left when the process ends."""
        if self.tracker and not self.off and threading.current_thread() is threading.main_thread():
            self.before_finish()
            with suppress(Exception):
                # After an exception the device may be stuck in a collective.
                self.tracker.finish(2 if hasattr(sys, "last_value") else patience_s)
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
