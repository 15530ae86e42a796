"""The few things that the step clock asks of an accelerator. None of them makes the host wait."""

from __future__ import annotations

import time
from typing import Any, Protocol, cast

import torch

from gputui.probe.device import card_uuid, memory_readings
from gputui.probe.sender import StepValues
from gputui.probe.steps import pinned
from gputui.protocol.series import StepSeries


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

    def record_event(self) -> DeviceEvent:
        """An event behind the work that is queued now."""
        event: Any = self._module.Event(enable_timing=True)
        event.record()
        return cast("DeviceEvent", event)

    def reuse(self, events: list[DeviceEvent]) -> None:
        """Takes back events that will not be read again."""

    def start_copy(self, scalars: list[torch.Tensor]) -> torch.Tensor:
        """Queues a copy of the scalars to the host. Read it only once a later event has been reached."""
        return self.copy_to_host(torch.stack(scalars))

    def copy_to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same for one tensor."""
        return pinned.copy_to_host(tensor)

    def memory(self) -> StepValues:
        return memory_readings(self._device)

    def new_cards(self) -> list[str] | None:
        """The UUIDs of all other cards that the process uses, if it has taken another since the last call."""
        return None


class CudaQueue(DeviceQueue):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._index = device.index or 0
        self._streams: dict[int, Any] = {}
        self._spare: list[Any] = []
        self._current_stream = torch._C._cuda_getCurrentRawStream
        self._record: Any = torch._C._CudaEventBase.record
        self._used = [device]
        cards = (torch.device("cuda", index) for index in range(self._module.device_count()))
        self._unused = [card for card in cards if card.index != self._index]

    def record_event(self) -> DeviceEvent:
        # Making an event, or the current stream's object, takes as long as recording it. So both are kept.
        event: DeviceEvent = self._spare.pop() if self._spare else self._module.Event(enable_timing=True)
        raw = self._current_stream(self._index)
        if raw not in self._streams:
            self._streams[raw] = self._module.current_stream(self._device)
        self._record(event, self._streams[raw])
        return event

    def reuse(self, events: list[DeviceEvent]) -> None:
        self._spare += events

    def memory(self) -> StepValues:
        """The figures of the card with the highest peak."""
        readings = [memory_readings(card) for card in self._used]
        return max(readings, key=lambda one: one.get(StepSeries.PEAK_MEM_GB, 0))

    def new_cards(self) -> list[str] | None:
        taken = [card for card in self._unused if memory_readings(card).get(StepSeries.PEAK_MEM_GB)]
        if not taken:
            return None
        self._used += taken
        self._unused = [card for card in self._unused if card not in taken]
        return [uuid for card in self._used[1:] if (uuid := card_uuid(card))]


class MpsQueue(DeviceQueue):
    """Times come from the host's clock here, since asking Metal for them can deadlock."""

    def record_event(self) -> DeviceEvent:
        return _HostTimedEvent(self._module.Event(enable_timing=False))


class _HostTimedEvent:
    def __init__(self, event: Any) -> None:
        event.record()
        self._event = event
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return bool(self._event.query())

    def synchronize(self) -> None:
        if not self.query():
            self._event.synchronize()
            self._seconds = time.perf_counter()

    def elapsed_time(self, end: _HostTimedEvent) -> float:
        return 1000 * (end._seconds - self._seconds)
