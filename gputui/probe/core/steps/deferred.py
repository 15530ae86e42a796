"""Reading scalars from a device without making the host wait for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from gputui.probe.core.steps.clock import keep_for_ever, queue_of
from gputui.probe.core.steps.device_queue import DeviceEvent, DeviceQueue

Numbers = dict[int, Any]
"""The values of scalars, under the keys that they were asked for with."""


class _Reading(NamedTuple):
    copies: list[tuple[list[int], torch.Tensor]]
    events: list[DeviceEvent]
    use: Callable[[Numbers], object]


class DeferredReads:
    def __init__(self) -> None:
        self._readings: deque[_Reading] = deque()
        self._queues: dict[torch.device, DeviceQueue | None] = {}

    def read(self, scalars: Mapping[int, torch.Tensor], use: Callable[[Numbers], object]) -> None:
        """Starts to copy the scalars. `deliver` passes them to `use`, in the order of these calls."""
        groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for key, scalar in scalars.items():
            groups.setdefault((scalar.device, scalar.dtype), []).append(key)
        reading = _Reading([], [], use)
        for (device, _), keys in groups.items():
            values = torch.stack([scalars[key] for key in keys])
            if device not in self._queues:
                self._queues[device] = queue_of(device)
            if queue := self._queues[device]:
                values = queue.copy_to_host(values)
                reading.events.append(queue.record_event())
            reading.copies.append((keys, values))
        self._readings.append(reading)

    def deliver(self, *, wait: bool = False) -> None:
        """Hands on what has reached the host or, with `wait`, everything."""
        while self._readings:
            copies, events, use = self._readings[0]
            if wait:
                for event in events:
                    event.synchronize()
            elif not all(event.query() for event in events):
                break
            self._readings.popleft()
            use({key: number for keys, values in copies for key, number in zip(keys, values.tolist())})

    def abandon(self) -> None:
        """Forgets what is under way, without touching the device."""
        keep_for_ever((self._readings, self._queues))
        self._readings, self._queues = deque(), {}
