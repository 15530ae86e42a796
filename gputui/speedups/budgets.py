"""Limits on the work that the speed-ups do for themselves, so that it never outweighs what they gain."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

_SHARE_FOR_RECHECKS = 0.007
"""Of the run's time, for all checks that are repeated."""
_STEPS_BETWEEN_RECHECKS, _WITHOUT_STEPS_S = 20, 300.0
"""A step with a check in it is not timed. Where steps are long, that share would allow one in every step."""
_FIRST_SET_UPS, _SET_UPS_EARNED = 600, 0.02


class TimeBudget:
    """Spaces out the repeats of some work, so that they take a share of the run's time."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._ended_at = self._wait_s = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._ended_at >= self._wait_s

    @contextmanager
    def spending(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._ended_at = time.monotonic()
            self._wait_s = (self._ended_at - began) / self._share


class RecheckTimer(TimeBudget):
    """The checks that are repeated all share one budget."""

    _running: ClassVar[weakref.WeakSet[RecheckTimer]] = weakref.WeakSet()
    _steps: ClassVar[int] = 0

    def __init__(self) -> None:
        super().__init__(_SHARE_FOR_RECHECKS)
        self._ended_in = -math.inf

    @classmethod
    def count_a_step(cls) -> None:
        cls._steps += 1

    @property
    def is_due(self) -> bool:
        waited_s, timers = time.monotonic() - self._ended_at, len(self._running) or 1
        is_spaced_out = self._steps - self._ended_in >= _STEPS_BETWEEN_RECHECKS * timers
        return waited_s >= self._wait_s * timers and (is_spaced_out or waited_s >= _WITHOUT_STEPS_S * timers)

    @contextmanager
    def spending(self) -> Iterator[None]:
        self._running.add(self)
        self._ended_in = self._steps
        with super().spending():
            yield


class SetUps:
    """Gives turns at studying, checking and capturing, to one thread, for as long as they pay."""

    def __init__(self, on_turn: Callable[[], None]) -> None:
        self._on_turn = on_turn
        self._left: float = _FIRST_SET_UPS
        self._thread, self._has_given_one = threading.current_thread(), False

    def is_their_thread(self) -> bool:
        """Only one thread's models are sped up, since a check changes things that all threads share."""
        thread = threading.current_thread()
        if thread is not self._thread and not (self._has_given_one and self._thread.is_alive()):
            self._thread = thread
        return thread is self._thread

    def take_a_turn(self) -> bool:
        """They run out if a script makes a model for every few steps, as in federated learning."""
        if self._left < 1:
            return False
        self._left -= 1
        self._has_given_one = True
        self._on_turn()
        return True

    def earn(self) -> None:
        """Counts a replay or a step."""
        self._left = min(self._left + _SET_UPS_EARNED, _FIRST_SET_UPS)
