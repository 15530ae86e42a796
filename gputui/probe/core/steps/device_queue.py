"""The few things that the step clock asks of an accelerator. None of them makes the host wait."""

from __future__ import annotations

import ctypes
import time
import weakref
from collections import defaultdict
from typing import Any, Protocol, cast

import torch

from gputui.probe.transport.sender import StepValues
from gputui.protocol.series import StepSeries
from gputui.torch_private.core import quick_cuda_calls
from gputui.torch_tools.device import card_uuid, memory_readings

_SMALLEST_BYTES = 512
_spare: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
"""Pinned buffers, by their size in bytes."""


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
        return _copy_to_pinned_memory(tensor)

    def memory(self) -> StepValues:
        return memory_readings(self._device)

    def new_cards(self) -> list[str] | None:
        """The UUIDs of all other cards that the process uses, if it has taken another since the last call."""
        return None


class CudaQueue(DeviceQueue):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._index = device.index or 0
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._spare: list[DeviceEvent] = []
        self._current_stream, self._record = quick_cuda_calls()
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
        return max(readings, key=lambda reading: reading.get(StepSeries.PEAK_MEM_GB, 0))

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
    def __init__(self, event: torch.mps.Event) -> None:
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


def _copy_to_pinned_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Queues the copy. Read it, and let go of it, only once the device has reached a later event.

    After a device-side assert every CUDA call fails, and torch aborts a process that frees pinned memory. The
    script would lose its own exit handlers and its exit code. So the buffers are kept, and used again.
    """
    if not tensor.is_cuda:
        return tensor.to("cpu", non_blocking=True, copy=True)
    size = max(1 << tensor.nbytes.bit_length(), _SMALLEST_BYTES)
    spare = _spare[size]
    buffer = spare.pop() if spare else _new_buffer(size)
    copy = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
    weakref.finalize(copy, spare.append, buffer).atexit = False
    copy.copy_(tensor.detach(), non_blocking=True)
    return copy


def _new_buffer(size_bytes: int) -> torch.Tensor:
    with torch.inference_mode(False):
        buffer = torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer))  # It must outlast the interpreter's shutdown too.
    return buffer
