"""Mistakes in the data that a DataLoader shows: an order that never changes, and workers that repeat."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from gputui.probe import link, summaries
from gputui.probe.inspection.mistakes import Mistakes
from gputui.probe.steps.batches import Epoch
from gputui.probe.watcher import watcher
from gputui.protocol import frames
from gputui.protocol.facts import Facts

COMPARED_BATCHES = 4
_MOST_BYTES = 4_000_000
_MOST_PARTS = 64
_MOST_EPOCHS = 20
"""Only so many epochs have their first batches compared."""


class EpochWatch:
    """Follows the first batches of one epoch."""

    def __init__(self, iterator: Any, *, compares: bool) -> None:
        self.order = _order(iterator)
        self.workers: int = iterator._num_workers
        self.has_ranks = link.rank_and_size()[1] > 1
        self.wanted = max(self.workers + 2 if self.workers > 1 else 0, COMPARED_BATCHES * self.has_ranks)
        if not compares:
            self.wanted = 0
        self.line = frames.current_users() if self.order or self.wanted else None
        self.checksums: list[int | None] = []
        self.is_judged = False


class DataWatch:
    def __init__(self, mistakes: Mistakes) -> None:
        self._mistakes = mistakes
        self._last: dict[int, Epoch] = {}
        """The latest epoch that was trained on, by the id of its dataset."""
        self._compared = 0
        self._has_sent = False

    def start_afresh(self) -> None:
        """Another model may well begin with the same order."""
        self._last = {}

    def fetched(self, epoch: Epoch, iterator: Any, batch: Any) -> None:
        if epoch.watch is None:
            compares = self._compared < _MOST_EPOCHS and epoch.fetched_with_grad
            epoch.watch = EpochWatch(iterator, compares=compares)
            self._compared += compares
        watch: EpochWatch = epoch.watch
        if len(watch.checksums) < watch.wanted:
            watch.checksums.append(_checksum(batch))
        if epoch.trained_on and not watch.is_judged:
            watch.is_judged = True
            self._compare_orders(epoch)
        if epoch.trained_on and len(watch.checksums) == watch.wanted:
            self._compare_batches(watch)
            epoch.is_watched = False
        elif not epoch.fetched_with_grad:
            epoch.is_watched = False

    def _compare_orders(self, epoch: Epoch) -> None:
        last, self._last[epoch.dataset] = self._last.get(epoch.dataset), epoch
        if last and last.exhausted and epoch.watch.order and epoch.watch.order == last.watch.order:
            self._mistakes.add("same_shuffle", epoch.watch.line)

    def _compare_batches(self, watch: EpochWatch) -> None:
        sums, workers = watch.checksums, watch.workers
        if not sums or None in sums:
            return
        # Workers take turns. Data that never changes at all is a benchmark's, and no mistake.
        if workers > 1 and sums[0] == sums[1] != sums[workers] == sums[workers + 1]:
            self._mistakes.add("workers_repeat", watch.line, str(workers))
        if watch.has_ranks and not self._has_sent:
            self._has_sent = True
            first = [one for one in sums[:COMPARED_BATCHES] if one is not None]
            watcher.facts(Facts(batch_checksums=first, batches_line=watch.line and str(watch.line)))


def _order(iterator: Any) -> tuple[int, int] | None:
    """All that decides the order of an epoch, if a DistributedSampler shuffles it."""
    sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
    if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__ and sampler.shuffle:
        return sampler.seed, sampler.epoch
    return None


def parts_of(batch: Any) -> Iterator[Any]:
    """What a batch holds, out of its lists, tuples and dicts."""
    if isinstance(batch, (list, tuple, Mapping)):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from parts_of(part)
    else:
        yield batch


def _checksum(batch: Any) -> int | None:
    """A checksum of a batch. None if it holds anything that cannot be read at once on the host."""
    checksum = 0
    for _, part in zip(range(_MOST_PARTS), parts_of(batch)):
        if isinstance(part, torch.Tensor):
            values = summaries.readable(part)
            if values is None or not values.is_cpu:
                return None
            values = values.contiguous()
            checksum = zlib.crc32(
                ctypes.string_at(values.data_ptr(), min(values.nbytes, _MOST_BYTES)), checksum
            )
        elif part is None or isinstance(part, (str, bytes, int, float)):
            checksum = zlib.crc32(ascii(part).encode(), checksum)
        else:
            return None
    return checksum
