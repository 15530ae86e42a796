"""Times a run of steps on the device's own clock, with no wait for the device in between."""

from __future__ import annotations

import math
import statistics
import time
from typing import Any, NamedTuple

import torch

_FEWEST_STEPS = 4
_SHORTEST_S, _LONGEST_S = 0.4, 3.0
_PRECISE = 0.015
"""It ends before _LONGEST_S once the mean's standard error is this share of it."""
_ROUGH, _FAR_SLOWER = 0.04, 2
"""That will do for steps that take so many times as long as those timed before, since each loses time."""
_SETTLING_S = 0.15
"""During one-off work a loader's workers get ahead, so the next steps are too quick, for at most as long."""
_RARE = 0.03
_FAR_LONGER = 3


class StepTime(NamedTuple):
    """They are ordered by their means. Other work only adds time, so the lower of two is the truer."""

    mean_ms: float
    error_ms: float
    steps: int

    def beats(self, other: StepTime, by: float = 0.01) -> bool:
        """Whether it is shorter by that share, and by more than the noise."""
        return self.mean_ms * (1 + by) + math.hypot(self.error_ms, other.error_ms) < other.mean_ms

    def pooled(self, other: StepTime) -> StepTime:
        steps = self.steps + other.steps
        mean_ms = (self.mean_ms * self.steps + other.mean_ms * other.steps) / steps
        return StepTime(
            mean_ms, math.hypot(self.error_ms * self.steps, other.error_ms * other.steps) / steps, steps
        )


def step_time(times_ms: list[float]) -> StepTime:
    """A few steps that are far longer than the rest have had an evaluation or a checkpoint, and are left out.

    The median would not do, since a loop that waits for several workers waits only in some of its steps.
    """
    ordered = sorted(times_ms)
    usual = len(ordered) - max(1, int(_RARE * len(ordered)))
    kept = ordered[:usual] + [
        time_ms for time_ms in ordered[usual:] if time_ms <= _FAR_LONGER * ordered[usual - 1]
    ]
    return StepTime(statistics.fmean(kept), statistics.stdev(kept) / math.sqrt(len(kept)), len(kept))


class TimingWindow:
    def __init__(self, device: torch.device, earlier: StepTime | None) -> None:
        self._device, self._earlier = device, earlier
        self._stamp: Any = None
        self._pairs: list[tuple[Any, Any]] = []
        self._ended_at = time.perf_counter()
        self._settled_at = self._ended_at + _SETTLING_S
        self._timed_s, self._next_look_s = 0.0, _SHORTEST_S

    def step_ended(self, is_untimed: bool) -> StepTime | None:
        """Gives the result once there is one."""
        began_at, self._ended_at = self._ended_at, time.perf_counter()
        start, self._stamp = self._stamp, self._now()
        if is_untimed:
            self._settled_at = max(
                self._settled_at, self._ended_at + min(self._ended_at - began_at, _SETTLING_S)
            )
        if is_untimed or start is None or self._ended_at < self._settled_at:
            return None
        self._pairs.append((start, self._stamp))
        self._timed_s += self._ended_at - began_at
        if len(self._pairs) < _FEWEST_STEPS or self._timed_s < self._next_look_s:
            return None
        self._next_look_s = 2 * self._timed_s
        result = step_time(self._times_ms())
        is_far_slower = self._earlier and result.mean_ms > _FAR_SLOWER * self._earlier.mean_ms
        share = _ROUGH if is_far_slower else _PRECISE
        is_enough = result.error_ms <= share * result.mean_ms or self._timed_s >= _LONGEST_S
        return result if is_enough else None

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return self._ended_at
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _times_ms(self) -> list[float]:
        if self._device.type != "cuda":
            return [1000 * (end - start) for start, end in self._pairs]
        self._stamp.synchronize()
        return [start.elapsed_time(end) for start, end in self._pairs]
