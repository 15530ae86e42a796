"""Timing steps, and reading their values, without making the host wait for the device."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gputui.probe.device import memory_gb
from gputui.probe.sender import Sender

Stamp = Any
"""A device event or, on a CPU, a reading of the host's clock."""


@dataclass(slots=True)
class _Step:
    number: int
    values: dict[str, float]
    tensors: Sequence[tuple[str, torch.Tensor]]
    start: Stamp
    marks: list[tuple[str, Stamp]]
    end: Stamp


@dataclass(slots=True)
class _Shipment:
    """Steps whose values are on their way to the host."""

    steps: list[_Step]
    values: torch.Tensor | None
    arrived: Stamp


class StepClock:
    """A step runs from the end of the one before to its own end, so step times add up to wall time."""

    def __init__(self, sender: Sender, device: torch.device) -> None:
        self.steps = 0
        self.saw_non_finite = False
        self._sender = sender
        self._device = device
        self._event = None if device.type == "cpu" else torch.get_device_module(device).Event
        self._marks: list[tuple[str, Stamp]] = []
        self._ended: list[_Step] = []
        self._shipped: deque[_Shipment] = deque()
        self._previous_end = self.now()

    def now(self) -> Stamp:
        if self._event is None:
            return time.perf_counter()
        event = self._event(enable_timing=True)
        event.record()
        return event

    def restart(self) -> None:
        """Leaves the time since the last step out of the next, for work that is timed pass by pass."""
        self._previous_end = self.now()

    def mark(self, phase: str, stamp: Stamp = None) -> None:
        """Gives the time since the last mark to a phase."""
        self._marks.append((phase, self.now() if stamp is None else stamp))

    def end_step(
        self, values: dict[str, float], tensors: Sequence[tuple[str, torch.Tensor]], end: Stamp = None
    ) -> None:
        """`tensors` are named scalars, which must not change before `ship`. Equal names are added up."""
        end = self.now() if end is None else end
        self.steps += 1
        values["time"] = round(time.time(), 4)
        self._ended.append(_Step(self.steps, values, tensors, self._previous_end, self._marks, end))
        self._previous_end, self._marks = end, []

    def ship(self) -> None:
        """Starts to copy the values of the ended steps to the host, behind the work already queued."""
        if not self._ended:
            return
        steps, self._ended = self._ended, []
        steps[-1].values.update(memory_gb(self._device))
        tensors = [tensor for step in steps for _, tensor in step.tensors]
        values = torch.stack(tensors).to("cpu", non_blocking=True) if tensors else None
        self._shipped.append(_Shipment(steps, values, self.now()))

    def collect(self, max_ahead: int | None = None) -> None:
        """Sends what has arrived. With `max_ahead`, waits until only so many shipments are on their way."""
        while self._shipped:
            shipment = self._shipped[0]
            if self._event is not None:
                if max_ahead is not None and len(self._shipped) > max_ahead:
                    shipment.arrived.synchronize()
                elif not shipment.arrived.query():
                    return
            self._shipped.popleft()
            numbers = iter(() if shipment.values is None else shipment.values.tolist())
            for step in shipment.steps:
                for (name, _), number in zip(step.tensors, numbers, strict=False):
                    step.values[name] = step.values.get(name, 0.0) + number
                    self.saw_non_finite |= not math.isfinite(number)
                self._send(step)

    def wait_ms(self, start: Stamp, end: Stamp) -> float:
        """Waits for the device to reach `end`."""
        if self._event is not None:
            end.synchronize()
        return self._elapsed_ms(start, end)

    def _send(self, step: _Step) -> None:
        values, previous = step.values, step.start
        values["step_ms"] = round(self._elapsed_ms(step.start, step.end), 4)
        for phase, stamp in step.marks:
            name = f"{phase}_ms"
            values[name] = round(values.get(name, 0.0) + self._elapsed_ms(previous, stamp), 4)
            previous = stamp
        self._sender.row(step.number, values)

    def _elapsed_ms(self, start: Stamp, end: Stamp) -> float:
        return float((end - start) * 1000 if self._event is None else start.elapsed_time(end))
