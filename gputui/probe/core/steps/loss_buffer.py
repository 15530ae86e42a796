"""Buffers the fast path's losses on the GPU.

Such steps cost the host no tensor of their own, and are read and sent as columns.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gputui.protocol.logged import SeriesName
from gputui.protocol.series import StepSeries

if TYPE_CHECKING:
    import torch

    from gputui.probe.core.steps.device_queue import DeviceEvent

SLOTS = 512
_ROW = 16


class LossBuffer:
    """A ring on the device. Each slot holds a 1 and a loss, until the ring has been copied."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        import torch

        # Wide rows, as compiled kernels expect their inputs to be aligned.
        self.buffer, self.dtype = torch.ones(SLOTS, _ROW, dtype=dtype, device=device), dtype
        self.one = torch.ones((), dtype=dtype, device=device)
        self.is_first = torch.arange(2, device=device) == 0
        self.pairs = self.buffer[:, :2].unbind()
        # Through `.data`, so that autograd does not take a write to another slot for a change to this one.
        self.ones = [view.data for view in self.buffer[:, 0].unbind()]
        self.losses = self.buffer[:, 1].unbind()
        self.written = 0
        self.copied = 0
        """How many had been written at the last copy."""


class FastSteps:
    """Steps of the fast path that follow one another."""

    def __init__(self, first: int, start: DeviceEvent) -> None:
        self.first = first
        self.start = start
        self.steps: list[tuple[DeviceEvent, list[int], float, int]] = []
        """For each: its end event, the slots of its losses, its learning rate, and its samples or 0."""
        self.values: dict[SeriesName, float] = {}
        """More values of the last one."""

    @property
    def events(self) -> list[DeviceEvent]:
        """The start of each step, and then the end of the last."""
        return [self.start, *(step[0] for step in self.steps)]

    def columns(self, slots: list[float]) -> dict[SeriesName, list[Any]]:
        """The steps' values, once the device has reached their end and `slots` has the ring's losses."""
        events = self.events
        _, used_slots, rates, samples = zip(*self.steps)
        columns: dict[SeriesName, list[Any]] = {
            StepSeries.LOSS: [sum([slots[index] for index in used]) for used in used_slots],
            StepSeries.STEP_MS: [round(start.elapsed_time(end), 4) for start, end in zip(events, events[1:])],
            StepSeries.LR: list(rates),
        }
        if any(samples):
            columns[StepSeries.SAMPLES] = [count or None for count in samples]
        return columns
