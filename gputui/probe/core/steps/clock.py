"""Timing steps, and reading their values, without making the host wait for the device.

On a CPU a step is sent as soon as it ends. On an accelerator it goes through four states:

1. open: its phases are being marked with device events.
2. ended (`end_step`): only its end time is sent. Its values are still tensors on the device.
3. copying (`start_copy`): the copy of its values to the host waits in the device's queue.
4. sent (`send_arrived`): the device has got past the copy, so the values and the times are read.
"""

from __future__ import annotations

import ctypes
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from gputui.probe.core.steps.loss_buffer import FastSteps, LossBuffer
from gputui.probe.core.steps.readout import (
    EndedStep,
    OnNonFinite,
    Readout,
    Scalars,
    Scaled,
    Stamp,
    elapsed_ms,
)
from gputui.probe.transport.sender import Sender, StepValues
from gputui.protocol.facts import Facts
from gputui.protocol.series import PAUSES, Phase, StepSeries

if TYPE_CHECKING:
    import torch

    from gputui.probe.core.steps.device_queue import DeviceEvent, DeviceQueue

_MAX_UNCOPIED = 1_000
"""Values that come with no step between them are copied once so many wait."""

_kept: list[object] = []
# An extra reference keeps them through the interpreter's shutdown too.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))


class StepProfiler(Protocol):
    """What the clock tells whoever runs the profilers. None of these raises."""

    @property
    def is_active(self) -> bool:
        """Whether a profile is being taken, or has been asked for."""

    def step_ended(self, step: int) -> bool:
        """Says whether a profiler has touched that step. It is first told the step before the clock's own."""

    def phase_begins(self, name: str) -> None:
        """With no name, the last phase has only ended."""

    def give_way(self) -> None:
        """Another user of torch's profiler is about to start it."""

    def after_fork(self) -> None: ...

    def close(self, step: int) -> None:
        """Delivers a profile that the run has ended in the middle of."""


class _Wanted(NamedTuple):
    """A value on the device that is no part of a step, and what is to be done with its number."""

    value: Scaled
    deliver: Callable[[float], None]


class _Copy(NamedTuple):
    """Steps whose values are on their way to the host."""

    steps: list[EndedStep | FastSteps]
    values: torch.Tensor | None
    slots: torch.Tensor | None
    done: DeviceEvent
    wanted: list[_Wanted]


def keep_for_ever(holder: object) -> None:
    """Keeps CUDA events alive. Freeing them aborts a forked child, and warns after a CUDA error."""
    _kept.append(holder)


def queue_of(device: torch.device | None) -> DeviceQueue | None:
    """The device's queue of work. None for a CPU, and for a script that has no torch."""
    if device is None or device.type == "cpu":
        return None
    from gputui.probe.core.steps.device_queue import CudaQueue, DeviceQueue, MpsQueue

    return {"cuda": CudaQueue, "mps": MpsQueue}.get(device.type, DeviceQueue)(device)


class StepClock:
    """Times steps. Each runs from the end of the one before to its own end, so they add up to wall time."""

    def __init__(
        self,
        sender: Sender,
        device: torch.device | None,
        steps: int = 0,
        also_finite: Sequence[StepSeries] = (),
        on_non_finite: OnNonFinite | None = None,
        profiler: StepProfiler | None = None,
    ) -> None:
        """`steps` have been run before."""
        self.steps = steps
        self.profiler = profiler
        self._sender = sender
        self._readout = Readout(sender, also_finite, on_non_finite)
        self._queue = queue_of(device)
        self.now: Callable[[], Stamp] = self._queue.record_event if self._queue else time.perf_counter
        self._marks: list[tuple[Phase, Stamp]] = []
        self.slots: LossBuffer | None = None
        self._ended: list[EndedStep | FastSteps] = []
        self._fast: FastSteps | None = None
        """Those among the ended that the next step of the fast path can join."""
        self._wanted: list[_Wanted] = []
        self._copies: deque[_Copy] = deque()
        if profiler:
            profiler.step_ended(steps)
        self._previous_end: Stamp = self.now()

    @property
    def saw_non_finite(self) -> bool:
        """Whether a loss, or one of `also_finite`, has arrived as NaN or inf."""
        return self._readout.saw_non_finite

    @property
    def is_profiled(self) -> bool:
        return self.profiler is not None and self.profiler.is_active

    def restart(self) -> None:
        """Leaves the time since the last step out of the next, for work that is timed pass by pass."""
        self._previous_end = self.now()

    def mark(self, phase: Phase, stamp: Stamp = None, then: str = "") -> None:
        """Gives the time since the last mark to a phase. `then` names what comes next, if that is known."""
        self._marks.append((phase, self.now() if stamp is None else stamp))
        self.begin(then)

    @property
    def mark_count(self) -> int:
        """The marks in the open step."""
        return len(self._marks)

    def rename_marks(self, first: int, stop: int | None, phase: Phase) -> None:
        """Gives some of those to another phase. A checkpoint stays one."""
        self._marks[first:stop] = [
            (old if old is Phase.CHECKPOINT else phase, stamp) for old, stamp in self._marks[first:stop]
        ]

    def end_marks(self) -> None:
        """Adds the evaluations and checkpoints since the last step to it, as no other follows."""
        marks, self._marks = self._marks, []
        if any(phase in PAUSES for phase, _ in marks):
            self._add(EndedStep(self.steps, {}, [], self._previous_end, marks, None))

    def begin(self, label: str) -> None:
        """Tells a profiler what starts now."""
        if self.profiler:
            self.profiler.phase_begins(label)

    def end_step(
        self, values: StepValues, scalars: Scalars, end: Stamp = None, ended_at: float | None = None
    ) -> None:
        """Ends the open step. A step time in `values` is added to the one that is measured.

        The tensors among `scalars` must not change before `start_copy`.
        """
        end = self.now() if end is None else end
        self.steps += 1
        step = EndedStep(self.steps, values, scalars, self._previous_end, self._marks, end)
        self._previous_end = end
        self._marks = []
        self._fast = None
        ended_at = ended_at or time.time()
        if self.profiler and self.profiler.step_ended(self.steps):
            values[StepSeries.PROFILED] = 1
        if self._queue is None:
            values[StepSeries.TIME] = ended_at
            self._readout.send(step, None)
        else:
            # Sent at once, in case the process is killed before the rest arrives.
            self._sender.step_ended((self.steps, ended_at))
            self._ended.append(step)

    def end_fast_step_on_cpu(self, ended_at: float, loss: float, rate: float, samples: int) -> None:
        """`end_step` with less work, for a finite loss where there are no marks and no profiler."""
        start, end = self._previous_end, time.perf_counter()
        self._previous_end = end
        self.steps += 1
        step_ms = int((end - start) * 1e7 + 0.5) / 1e4
        self._sender.add_steps((self.steps, loss, step_ms, ended_at, rate, samples or None))

    def end_fast_step_on_device(self, ended_at: float, slots: list[int], rate: float, samples: int) -> None:
        """The same on a device, for losses that lie in these of `slots`."""
        self.steps += 1
        if self._fast is None:
            self._fast = FastSteps(self.steps, self._previous_end)
            self._ended.append(self._fast)
        self._previous_end = self.now()
        self._fast.steps.append((self._previous_end, slots, rate, samples))
        self._sender.step_ended((self.steps, ended_at))
        if self._copies:
            self.send_arrived()

    def annotate(self, number: int, scalars: Scalars) -> None:
        """Adds values to a step, without timing anything."""
        self._add(EndedStep(number, {}, scalars, None, [], None))

    def read_later(self, value: float | Scaled, deliver: Callable[[float], None]) -> None:
        """Calls `deliver` with a value's number, once that has come with the steps' own."""
        if not isinstance(value, Scaled):
            deliver(value)
            return
        self._wanted.append(_Wanted(value, deliver))
        if len(self._wanted) > _MAX_UNCOPIED:
            self.start_copy()
            self.send_arrived()

    def _add(self, step: EndedStep) -> None:
        if self._queue is None:
            self._readout.send(step, None)
            return
        self._ended.append(step)
        if len(self._ended) > _MAX_UNCOPIED:
            self.start_copy()
            self.send_arrived()

    def start_copy(self, *, reads_memory: bool = True) -> None:
        """Starts to copy the values of the ended steps to the host, behind the work already queued."""
        if not (self._ended or self._wanted) or self._queue is None:
            return
        self._fast = None
        ended, self._ended = self._ended, []
        wanted, self._wanted = self._wanted, []
        steps = [step for step in ended if isinstance(step, EndedStep)]
        timed = [step for step in ended if isinstance(step, FastSteps) or step.end is not None]
        if timed and reads_memory:
            timed[-1].values.update(self._queue.memory())
            if (cards := self._queue.new_cards()) and self._sender.sends_steps:
                self._sender.facts(Facts(other_cards=cards))
        tensors = [
            value.tensor if isinstance(value, Scaled) else value
            for step in steps
            for _, value in step.scalars
            if not isinstance(value, float)
        ]
        tensors += [value.tensor for value, _ in wanted]
        values = self._queue.start_copy(tensors) if tensors else None
        slots = None
        if self.slots and len(steps) < len(ended):
            slots = self._queue.copy_to_host(self.slots.buffer)
        if self.slots:
            self.slots.copied = self.slots.written
        self._copies.append(_Copy(ended, values, slots, self.now(), wanted))

    def send_arrived(self, max_ahead: int | None = None) -> bool:
        """Sends the steps whose values have reached the host, and says whether no copy is left.

        With `max_ahead`, it first waits until only so many copies are on their way.
        """
        while self._queue and self._copies:
            copy = self._copies[0]
            if max_ahead is not None and len(self._copies) > max_ahead:
                copy.done.synchronize()
            elif not copy.done.query():
                return False
            self._copies.popleft()
            numbers = iter(() if copy.values is None else copy.values.tolist())
            slots = [] if copy.slots is None else copy.slots[:, 1].tolist()
            for step in copy.steps:
                if isinstance(step, FastSteps):
                    self._readout.send_fast(step, slots)
                    self._queue.reuse(step.events[:-1])
                else:
                    self._readout.send(step, numbers)
                    if step.start is not None:
                        self._queue.reuse([step.start])
            for value, deliver in copy.wanted:
                deliver(next(numbers) * value.factor)
        return True

    def close(self) -> None:
        if self.profiler:
            self.profiler.close(self.steps)

    def wait_ms(self, start: Stamp, end: Stamp) -> float:
        """Waits for the device to reach `end`, and returns the time since `start`."""
        if self._queue is not None:
            end.synchronize()
        return elapsed_ms(start, end)
