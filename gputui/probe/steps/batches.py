"""Counting the samples that a step trained on, where a DataLoader shows its batch size."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any


class Batches:
    """Counts the samples of a step. Only a batch that a backward pass follows counts, so no evaluation's."""

    def __init__(self) -> None:
        self._dataset: int | None = None
        self._waiting: deque[int] = deque(maxlen=4096)
        self._used = 0

    def fetched(self, iterator: Any, batch: Any) -> None:
        sampler = iterator._index_sampler
        size = getattr(sampler, "batch_size", None)
        if id(iterator._dataset) != self._dataset:
            self._dataset = id(iterator._dataset)
            self._waiting.clear()
        if size:
            rows = _rows(batch)
            # Only the last batch can be short. Elsewhere a short first axis is not the batch's.
            self._waiting.append(rows if rows and rows < size and _is_last(iterator) else size)

    def used(self) -> None:
        """Counts the oldest waiting batch as trained on. Some frameworks fetch several ahead."""
        if self._waiting:
            self._used += self._waiting.popleft()

    def take(self) -> int:
        used, self._used = self._used, 0
        return used


def _rows(batch: Any) -> int | None:
    while isinstance(batch, (list, tuple, Mapping)) and batch:
        batch = next(iter(batch.values())) if isinstance(batch, Mapping) else batch[0]
    shape = getattr(batch, "shape", None)
    return shape[0] if shape else None


def _is_last(iterator: Any) -> bool:
    try:
        return bool(iterator._num_yielded == len(iterator))
    except TypeError:
        return True
