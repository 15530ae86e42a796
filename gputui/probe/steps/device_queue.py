"""The few things that the step clock asks of an accelerator. None of them makes the host wait."""

from __future__ import annotations

from typing import Any, Protocol, cast

import torch

from gputui.probe.device import memory_readings
from gputui.probe.sender import StepValues


class DeviceEvent(Protocol):
    """A point in the device's queue of work, as torch.cuda.Event is."""

    def query(self) -> bool:
        """Whether the device has reached it."""

    def synchronize(self) -> None:
        """Waits until the device has reached it."""

    def elapsed_time(self, end: Any) -> float:
        """The milliseconds from here to a later event. The device must have reached both."""


class DeviceQueue:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._cuda_index = (device.index or 0) if device.type == "cuda" else None
        self._streams: dict[int, Any] = {}

    def record_event(self) -> DeviceEvent:
        """An event behind the work that is queued now."""
        event: Any = self._module.Event(enable_timing=True)
        if self._cuda_index is None:
            event.record()
        else:
            # Making the current stream's object takes longer than recording the event, so it is kept.
            raw = torch._C._cuda_getCurrentRawStream(self._cuda_index)
            if raw not in self._streams:
                self._streams[raw] = self._module.current_stream(self._device)
            event.record(self._streams[raw])
        return cast("DeviceEvent", event)

    def start_copy(self, scalars: list[torch.Tensor]) -> torch.Tensor:
        """Queues a copy of the scalars to the host. Read it only once a later event has been reached."""
        return torch.stack(scalars).to("cpu", non_blocking=True)

    def memory(self) -> StepValues:
        return memory_readings(self._device)
