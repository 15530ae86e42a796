"""Timing steps, and reading their values, without making the host wait for the device."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gputui.probe.sender import Sender

if TYPE_CHECKING:
    import torch

    from gputui.probe.profiling.session import Session

Stamp = Any
"""A device event or, on a CPU, a reading of the host's clock."""

Scalars = Sequence[tuple[str, Any]]
"""Named floats or scalar tensors. Those of one name are added up."""


class _Step(NamedTuple):
    number: int
    values: dict[str, float]
    scalars: Scalars
    start: Stamp
    marks: list[tuple[str, Stamp]]
    end: Stamp


class _Shipment(NamedTuple):
    """Steps whose values are on their way to the host."""

    steps: list[_Step]
    values: torch.Tensor | None
    arrived: Stamp


class StepClock:
    """A step runs from the end of the one before to its own end, so step times add up to wall time."""

    def __init__(
        self, sender: Sender, device: torch.device | None, steps: int = 0, planned: int | None = None
    ) -> None:
        self.steps = steps
        self.saw_non_finite = False
        self._sender = sender
        self._device = None if device is None or device.type == "cpu" else device
        self.now: Callable[[], Stamp] = (
            time.perf_counter if self._device is None else _event_maker(self._device)
        )
        self._marks: list[tuple[str, Stamp]] = []
        self._ended: list[_Step] = []
        self._shipped: deque[_Shipment] = deque()
        self.on_device = self._device is not None
        self.session: Session | None = None
        self._profiled_device, self._planned = device, planned
        self._profile()
        self._previous_end = self.now()

    def restart(self) -> None:
        """Leaves the time since the last step out of the next, for work that is timed pass by pass."""
        self._previous_end = self.now()

    def mark(self, phase: str, stamp: Stamp = None, then: str = "") -> None:
        """Gives the time since the last mark to a phase. `then` names the next, if that is known."""
        self._marks.append((phase, self.now() if stamp is None else stamp))
        self.begin(then)

    def begin(self, phase: str) -> None:
        if self.session:
            self.session.tool.begin(phase)

    def end_step(self, values: dict[str, float], scalars: Scalars, end: Stamp = None) -> None:
        """The tensors among `scalars` must not change before `ship`. A "step_ms" in `values` is added on."""
        end = self.now() if end is None else end
        self.steps += 1
        step = _Step(self.steps, values, scalars, self._previous_end, self._marks, end)
        self._previous_end, self._marks = end, []
        ended_at = values.pop("time", None) or time.time()
        if (self.session or self._sender.wish) and self._profile():
            values["profiled"] = 1
        if self._device is None:
            values["time"] = ended_at
            self._send(step, [float(value) for _, value in scalars])
        else:
            # That it has ended is told at once, in case the process is killed before the rest arrives.
            self._sender.row(self.steps, {"time": ended_at})
            self._ended.append(step)

    def annotate(self, number: int, scalars: Scalars) -> None:
        """Adds values to a step, without timing anything."""
        step = _Step(number, {}, scalars, None, [], None)
        if self._device is None:
            self._send(step, [float(value) for _, value in scalars])
        else:
            self._ended.append(step)

    def ship(self) -> None:
        """Starts to copy the values of the ended steps to the host, behind the work already queued."""
        if not self._ended or self._device is None:
            return
        import torch

        from gputui.probe.device import memory_gb

        steps, self._ended = self._ended, []
        steps[-1].values.update(memory_gb(self._device))
        tensors = [value for step in steps for _, value in step.scalars if not isinstance(value, float)]
        values = torch.stack(tensors).to("cpu", non_blocking=True) if tensors else None
        self._shipped.append(_Shipment(steps, values, self.now()))

    def collect(self, max_ahead: int | None = None) -> bool:
        """Sends what has arrived, and says whether that was all.

        With `max_ahead`, it waits until only so many shipments are on their way.
        """
        while self._shipped:
            shipment = self._shipped[0]
            if max_ahead is not None and len(self._shipped) > max_ahead:
                shipment.arrived.synchronize()
            elif not shipment.arrived.query():
                return False
            self._shipped.popleft()
            numbers = iter(() if shipment.values is None else shipment.values.tolist())
            for step in shipment.steps:
                self._send(step, [v if isinstance(v, float) else next(numbers) for _, v in step.scalars])
        return True

    def close(self) -> None:
        if self.session:
            self.session.close(self.steps)

    def _profile(self) -> bool:
        """Between two steps. Says whether a profiler has touched the one that has ended."""
        if self._sender.wish and self.session is None:
            from gputui.probe.profiling import session

            wish, self._sender.wish = self._sender.wish, ""
            self.session = session.start(wish, self._sender, self._profiled_device, self.steps, self._planned)
        touched = self.session is not None and self.session.step_ended(self.steps)
        if self.session and self.session.over:
            self.session = None
        return touched

    def wait_ms(self, start: Stamp, end: Stamp) -> float:
        """Waits for the device to reach `end`."""
        if self._device is not None:
            end.synchronize()
        return self._elapsed_ms(start, end)

    def _send(self, step: _Step, numbers: list[float]) -> None:
        values, previous = step.values, step.start
        for (name, _), number in zip(step.scalars, numbers):
            values[name] = values.get(name, 0.0) + number
            if not math.isfinite(number):
                self.saw_non_finite = True
        if step.end is not None:
            values["step_ms"] = round(values.get("step_ms", 0.0) + self._elapsed_ms(step.start, step.end), 4)
        for phase, stamp in step.marks:
            name = f"{phase}_ms"
            values[name] = round(values.get(name, 0.0) + self._elapsed_ms(previous, stamp), 4)
            previous = stamp
        self._sender.row(step.number, values)

    def _elapsed_ms(self, start: Stamp, end: Stamp) -> float:
        if self._device is None:
            return float(end - start) * 1000
        return float(start.elapsed_time(end))


def _event_maker(device: torch.device) -> Callable[[], Stamp]:
    import torch

    module = torch.get_device_module(device)
    streams: dict[int, Any] = {}

    def on_any_device() -> Stamp:
        event = module.Event(enable_timing=True)
        event.record()
        return event

    def on_cuda() -> Stamp:
        # Making the current stream's object takes longer than recording the event.
        raw = torch._C._cuda_getCurrentRawStream(index)
        stream = streams.get(raw) or streams.setdefault(raw, module.current_stream(device))
        event = module.Event(enable_timing=True)
        event.record(stream)
        return event

    index = device.index or 0
    return on_cuda if device.type == "cuda" else on_any_device
