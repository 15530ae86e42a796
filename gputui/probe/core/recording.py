"""One process's recording: its connection, its steps and its account. It works without torch too."""

from __future__ import annotations

import atexit
import os
import platform
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gputui.probe.core import exits
from gputui.probe.core.account import Ledger
from gputui.probe.core.backward.passes import ThreadPasses
from gputui.probe.core.steps.clock import StepClock, StepProfiler, keep_for_ever
from gputui.probe.core.steps.readout import Scaled
from gputui.probe.core.steps.tracker import StepTracker
from gputui.probe.transport import failure, link
from gputui.probe.transport.outbox import Outbox
from gputui.probe.transport.sender import RecordType, Sender, StepValues
from gputui.protocol.facts import Facts
from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.protocol.logged import SeriesName
from gputui.protocol.notices import Topic
from gputui.protocol.scratch import exit_file
from gputui.protocol.stages import StageName
from gputui.torch_tools.process import in_data_worker, rank_and_size

if TYPE_CHECKING:
    import torch

    from gputui.probe.core.backward.losses import Capture

_DEVICE_PATIENCE_S = 60
_HURRIED_PATIENCE_S = 2
"""After an exception, or at os._exit, the device may be stuck in a collective."""
_PIPE_PATIENCE_S = 5
_SIDE_BY_SIDE = (
    "Several processes train at once as one rank. The steps are the first one's, and the others' losses are "
    "only checked for NaN."
)


class LoopCallbacks:
    """What the recording tells the code that follows torch's calls. In a script with no torch, none does."""

    def training_starts(self) -> None: ...

    def training_ends(self) -> None:
        """The last steps are about to be sent."""

    def training_ended(self, device_is_idle: bool) -> None:
        """If the device has caught up, waiting for it costs nothing."""

    def forked(self) -> None: ...

    def leave_fast_path(self) -> None:
        """Something out of the ordinary has happened, so the next step needs a full look."""


class Recording:
    def __init__(self, make_profiler: Callable[[Sender, torch.device | None], StepProfiler]) -> None:
        self.loop = LoopCallbacks()
        self._make_profiler = make_profiler
        self.broken = False
        """Whether an error has turned the probe off. It then stays off in forked children too."""
        self.optimizer_count = 0
        self._watches_threads = self._watches_children = False
        self.reset()

    def reset(self) -> None:
        self.off = self.broken
        self.lock = threading.RLock()
        """Held while the probe works, as several threads may train."""
        self.capture: Capture | None = None
        """The CUDA graph that is being captured, if any. Nothing may be launched then."""
        self.manual = False
        """Whether the script ends its own steps."""
        self.passes = ThreadPasses()
        self.tracker: StepTracker | None = None
        self.account: Ledger | None = None
        self.device: torch.device | None = None
        self.gpu: torch.device | None = None
        """The device, unless it is the CPU or nothing is being recorded."""
        self.ready_at = time.perf_counter()
        """The time of the latest sign of setting up. Step 1 is timed from it."""
        self.logged_early: StepValues = {}
        """What was logged before the first step."""
        self.outbox = Outbox()
        self.unread_early: list[tuple[Scaled, Callable[[float], None]]] = []
        """Values on a GPU that came before it was known, each with what is to be done with its number."""
        self._resting_step = 0
        """The last step of a tracker that has finished."""
        self._sender: Sender | None = None
        self._claim: link.RankClaim | None = None
        self._has_trained = self._has_failed = self._is_in_a_pool = False
        self._sent_non_finite = False

    def after_fork(self) -> None:
        """Starts afresh in a child."""
        keep_for_ever(self.tracker)
        if self.tracker and self.tracker.clock.profiler:
            self.tracker.clock.profiler.after_fork()
        self.reset()
        self.loop.forked()

    def guard(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls code that the verdict rests on, unless the probe is off. An error turns the probe off."""
        if self.off:
            return None
        try:
            with self.lock:
                return function(*arguments)
        except Exception as error:
            self.turn_off(error)
            return None

    @property
    def steps_made(self) -> int:
        """The steps since this process began to train."""
        return self.tracker.clock.steps - self.outbox.began_after if self.tracker else 0

    def logging_step(self) -> int:
        """The step of what is logged now: the one under way after a backward pass, or else the last."""
        tracker, passes = self.tracker, self.passes.get(threading.get_ident())
        if tracker is None:
            return self._resting_step
        is_under_way = tracker.is_mid_round or (passes is not None and passes.is_mid_step)
        return tracker.clock.steps + 1 if is_under_way else tracker.clock.steps

    def open_account(self) -> Ledger:
        if self.account is None:
            self.account = Ledger(self._connected())
            self._has_trained = True
        return self.account

    def start(self, device: torch.device | None) -> StepTracker | None:
        """Starts recording, at the first sign of training, so that launchers and helpers stay quiet."""
        if in_data_worker():
            self.off = True
            return None
        lead_in_ms = 1000 * (time.perf_counter() - self.ready_at)
        self.open_account()
        sender = self._connected()
        self._claim = claim = link.RankClaim.take(sender.rank)
        sender.sends_steps = claim is not None
        sender.on_sent = claim.note_sent if claim else None
        if claim is None:
            sender.notice(Topic.SEVERAL_TRAINERS, _SIDE_BY_SIDE)
        self.outbox.began_after = claim.earlier_steps if claim else 0
        # Ranks print alike. In a pipeline it is the last that has something to say.
        is_first_here = os.environ.get("LOCAL_RANK") == "0"
        self.outbox.sends_lines = is_first_here or sender.rank in (0, rank_and_size()[1] - 1)
        self.loop.training_starts()
        sender.outbox = self.outbox
        return self._start_on(device, self.outbox.began_after, lead_in_ms)

    def move(self, tracker: StepTracker, device: torch.device | None) -> StepTracker:
        """Moves to a GPU after a trial on the CPU, whose clock would wait for the GPU to read each loss."""
        tracker.finish([], patience_s=0)
        return self._start_on(device, tracker.clock.steps, 0)

    def _start_on(self, device: torch.device | None, earlier_steps: int, lead_in_ms: float) -> StepTracker:
        self.device = device
        self.gpu = None if device is None or device.type == "cpu" else device
        sender = self._connected()
        if sender.sends_steps:
            sender.send("device", **_describe(device), world_size=rank_and_size()[1])
            sender.stage(StageName.TRAINING)
        profiler = self._make_profiler(sender, device)
        clock = StepClock(
            sender, device, earlier_steps, on_non_finite=self.report_non_finite, profiler=profiler
        )
        self.tracker = StepTracker(sender, clock, lead_in_ms)
        self.tracker.values.update(self.logged_early)
        self.logged_early = {}
        while self.gpu and self.unread_early:
            value, deliver = self.unread_early.pop(0)
            if value.tensor.device == self.gpu:
                clock.read_later(value, deliver)
        return self.tracker

    def facts(self, facts: Facts) -> None:
        if self._connected().sends_steps:
            self._connected().facts(facts)

    def send(self, record_type: RecordType, /, **fields: Any) -> None:
        self._connected().send(record_type, **fields)

    def send_at_once(self, record_type: RecordType, /, **fields: Any) -> None:
        """Sends a record from any thread, and returns when it has left: the process may be about to die."""
        self._send_apart(lambda sender: sender.send(record_type, **fields))

    def notice(self, topic: Topic, text: str) -> None:
        self._connected().notice(topic, text)

    def report_non_finite(self, step: int, name: SeriesName, value: float) -> None:
        """Sends the first loss that is not finite, and waits until it has left: the process may die of it."""
        if not self._sent_non_finite:
            self._sent_non_finite = True
            sender = self._connected()
            sender.send("nonfinite", step=step, name=name, value=value, aside=not sender.sends_steps)
            sender.flush(timeout_s=1)

    def watch_threads(self) -> None:
        """From now on, reports an exception that ends a thread that has trained."""
        if not self._watches_threads:
            self._watches_threads = True
            exits.when_a_thread_dies(lambda: self.passes.has_current_thread(), self.report_failure)

    def watch_children(self) -> None:
        """The same for this process and its forks, if multiprocessing runs them."""
        if not self._watches_children:
            self._watches_children = True
            exits.when_a_child_dies(lambda error: None if in_data_worker() else self.report_failure(error))

    def turn_off(self, error: BaseException) -> None:
        """Stops recording for good, and says why. The hooks take themselves off at the next backward pass.

        An error from one of the script's signal handlers is the script's, and is raised again.
        """
        reraise_if_the_scripts(error)
        self.off = self.broken = True
        self.loop.leave_fast_path()
        self._say_off(f"The probe turned itself off, and training went on: {one_line(error)}.")

    def report_no_hooks(self, error: BaseException) -> None:
        """Says that the hooks could not be installed. `gputui.log` and `gputui.step` need none, and go on."""
        self._say_off(f"The probe is off, as it cannot hook into this torch: {one_line(error)}.")

    def _say_off(self, words: str) -> None:
        if self._sender:
            self._sender.notice(Topic.PROBE_OFF, words)
        else:
            self._send_apart(lambda sender: sender.notice(Topic.PROBE_OFF, words))

    def report_failure(self, error: BaseException) -> None:
        self._has_failed = True
        about = {"in_training": self._has_trained, "program": link.program_id(), "script": link.script_id()}
        self._send_apart(lambda sender: sender.failure(failure.describe(error), **about))

    def _send_apart(self, send: Callable[[Sender], None]) -> None:
        """Sends on a connection of its own, which leaves no thread or exit handler behind."""
        with suppress(Exception):
            sender = link.connect(self._sender.rank if self._sender else None)
            try:
                send(sender)
            finally:
                sender.close()

    def settle(self, patience_s: float = _DEVICE_PATIENCE_S) -> None:
        """Sends all that is left, and closes the account. If training goes on, it opens another."""
        # The thread that holds the lock may be the reason why another is ending the process.
        if self.account is None or not self.lock.acquire(timeout=_HURRIED_PATIENCE_S):
            return
        try:
            self.loop.leave_fast_path()
            try:
                self._close(self.account, patience_s)
            except Exception:  # Such as a CUDA error. The account stays open, which the recorder sees.
                keep_for_ever(self.tracker)
                self._connected().flush(_HURRIED_PATIENCE_S)
            self._resting_step = self.tracker.clock.steps if self.tracker else self._resting_step
            self.tracker = self.account = self._claim = self.gpu = None
            self.ready_at = time.perf_counter()
        finally:
            self.lock.release()

    def _close(self, account: Ledger, patience_s: float) -> None:
        complete = self.capture is None
        if self.tracker and complete and not self.off:
            self.loop.training_ends()
            complete = self.tracker.finish(self.passes.take_all(), patience_s)
            self.loop.training_ended(complete and self.tracker.device_catches_up(_HURRIED_PATIENCE_S))
        account.close(complete=complete, patience_s=_PIPE_PATIENCE_S)
        self._connected().on_sent = None
        if self._claim:
            self._claim.release()

    def finish(self, patience_s: float = _DEVICE_PATIENCE_S) -> None:
        """Sends what is left when the process ends."""
        had_account = self.account is not None
        self.settle(_HURRIED_PATIENCE_S if hasattr(sys, "last_value") else patience_s)
        self.off = True
        if self._sender:
            self._sender.close(timeout_s=0 if had_account else _PIPE_PATIENCE_S)

    def _exit(self, code: int | None = None) -> None:
        """Finishes, and leaves the exit code, which a shell may hide. Only os._exit gives `code`."""
        self.finish(_DEVICE_PATIENCE_S if code is None else _HURRIED_PATIENCE_S)
        # An exception has its own report, and the way in which a pool ends its workers says nothing.
        if self._has_trained and not (self._has_failed or hasattr(sys, "last_value") or self._is_in_a_pool):
            with suppress(OSError, KeyError):
                exits.leave_the_exit_code(link.beside_the_pipe(exit_file(os.getpid())), code)

    def _connected(self) -> Sender:
        if self._sender is None:
            self._sender = link.connect()
            atexit.register(self._exit)
            exits.before_os_exit(self._exit)
            exits.before_a_child_ends(self.finish)
            self.watch_children()
            self._is_in_a_pool = exits.before_each_pool_result(self.settle)
        return self._sender


def _describe(device: torch.device | None) -> dict[str, Any]:
    """The fields of a `device` record. A script without torch has no device."""
    if device is None:
        return {"kind": "unknown", "name": "", "python": platform.python_version(), "host": platform.node()}
    from gputui.torch_tools.device import describe

    return describe(device)
