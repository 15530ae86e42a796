"""Plain steps in bulk: steps that have no marks, and whose losses lie in one buffer on the device.

They cost the host no tensor of their own, and are read and sent as columns.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from gputui.protocol.logged import SeriesName
from gputui.protocol.series import StepSeries

if TYPE_CHECKING:
    import torch

SLOTS = 512


class Scaled(NamedTuple):
    """A scalar on the device, and a factor that is applied once it has reached the host."""

    tensor: torch.Tensor
    factor: float


class LossSlots:
    """A ring of scalars on the device. Each holds a loss, negated, until the ring has been copied."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self.buffer, self.dtype = buffer, buffer.dtype
        self.views = buffer.unbind()
        self.scaled = [Scaled(view, -1.0) for view in self.views]
        """Each slot as a loss, for a step that turns out not to be plain."""
        self.written = 0
        self.copied = 0
        """How many had been written at the last copy."""


class PlainSteps:
    """Steps that follow one another."""

    def __init__(self, first: int, start: Any) -> None:
        self.first = first
        self.start = start
        self.steps: list[tuple[Any, list[int], float, int]] = []
        """For each: its end event, the slots of its losses, its learning rate, and its samples or 0."""
        self.values: dict[SeriesName, float] = {}
        """More values of the last one."""

    @property
    def events(self) -> list[Any]:
        """The start of each step, and then the end of the last."""
        return [self.start, *(step[0] for step in self.steps)]

    def columns(self, slots: list[float]) -> dict[SeriesName, list[Any]]:
        """The steps' values, once the device has reached their end and `slots` is the ring on the host."""
        events = self.events
        _, used_slots, rates, samples = zip(*self.steps)
        columns: dict[SeriesName, list[Any]] = {
            StepSeries.LOSS: [0.0 - sum([slots[index] for index in used]) for used in used_slots],
            StepSeries.STEP_MS: [round(start.elapsed_time(end), 4) for start, end in zip(events, events[1:])],
            StepSeries.LR: list(rates),
        }
        if any(samples):
            columns[StepSeries.SAMPLES] = [count or None for count in samples]
        return columns
