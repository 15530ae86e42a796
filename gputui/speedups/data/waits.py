"""How long a loop waits for its batches, over the latest stretches of the run."""

from __future__ import annotations

_STRETCH_S = 0.1
_FEWEST_BATCHES = 3


class Waits:
    """Of the last two stretches, the one with less waiting counts. An epoch's first batch is always late."""

    def __init__(self, workers: int) -> None:
        self.wait_s = self.busy_s = 0.0
        """For a batch: the time in the loader, and outside it. Both are 0 until they are known."""
        self.total_s = 0.0
        self._fewest_batches = max(_FEWEST_BATCHES, workers)  # Workers deliver in bursts, of a batch each.
        self._before = (0.0, 0.0)
        self._batches, self._waited_s, self._busy_s = 0, 0.0, 0.0

    @property
    def share(self) -> float:
        return self.wait_s and self.wait_s / (self.wait_s + self.busy_s)

    def add(self, wait_s: float, busy_s: float) -> None:
        self.total_s += wait_s
        self._batches += 1
        self._waited_s += wait_s
        self._busy_s += busy_s
        if self._waited_s + self._busy_s >= _STRETCH_S and self._batches >= self._fewest_batches:
            latest = self._waited_s / self._batches, self._busy_s / self._batches
            self.wait_s, self.busy_s = min(latest, self._before)
            self._before = latest
            self._batches, self._waited_s, self._busy_s = 0, 0.0, 0.0

    def cost_s(self, workers: int) -> float:
        """The time that it takes to read a batch, if so many workers read and the loop waits for them."""
        return workers * (self.wait_s + self.busy_s) if workers else self.wait_s
