"""Mistakes in the data that a DataLoader shows: an order that never changes, and workers that repeat."""

from __future__ import annotations

import ctypes
import weakref
import zlib

import torch
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from gputui.probe.core.observer import ObserverContext
from gputui.probe.core.script.batches import Epoch
from gputui.probe.observers.inspection.base import COMPARED_BATCHES, Inspection
from gputui.protocol import frames
from gputui.protocol.facts import Facts
from gputui.torch_private.core import LoaderIterator, sampler_of
from gputui.torch_private.inspection import workers_of
from gputui.torch_tools import summaries
from gputui.torch_tools.process import rank_and_size
from gputui.torch_tools.tensors import parts_of

_MOST_BYTES = 4_000_000
_MOST_PARTS = 64
_MOST_EPOCHS = 20
"""Only so many epochs have their first batches compared."""


class _EpochWatch:
    """Follows the first batches of one epoch."""

    def __init__(self, iterator: LoaderIterator, *, compares: bool) -> None:
        self.order = _order(iterator)
        self.workers: int = workers_of(iterator)
        self.has_ranks = rank_and_size()[1] > 1
        self.wanted = max(self.workers + 2 if self.workers > 1 else 0, COMPARED_BATCHES * self.has_ranks)
        if not compares:
            self.wanted = 0
        self.line = frames.current_users() if self.order or self.wanted else None
        self.checksums: list[int | None] = []
        self.is_judged = False


class LoaderOrder(Inspection):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._watches: weakref.WeakKeyDictionary[Epoch, _EpochWatch] = weakref.WeakKeyDictionary()
        self._done: Epoch | None = None
        """The latest epoch whose batches have nothing more to show."""
        self._last: dict[int, Epoch] = {}
        """The latest epoch that was trained on, by the id of its dataset."""
        self._compared = 0
        self._has_sent = False

    def optimizer_made(self, optimizer: Optimizer) -> None:
        """Another model may well begin with the same order."""
        self._last = {}

    def batch_fetched(self, epoch: Epoch, iterator: LoaderIterator, batch: object) -> None:
        if epoch is self._done:
            return
        if epoch not in self._watches:
            compares = self._compared < _MOST_EPOCHS and epoch.fetched_with_grad
            self._watches[epoch] = _EpochWatch(iterator, compares=compares)
            self._compared += compares
        watch = self._watches[epoch]
        if len(watch.checksums) < watch.wanted:
            watch.checksums.append(_checksum(batch))
        if epoch.trained_on and not watch.is_judged:
            watch.is_judged = True
            self._compare_orders(epoch, watch)
        if epoch.trained_on and len(watch.checksums) == watch.wanted:
            self._compare_batches(watch)
            self._done = epoch

    def _compare_orders(self, epoch: Epoch, watch: _EpochWatch) -> None:
        last, self._last[epoch.dataset] = self._last.get(epoch.dataset), epoch
        if last and last.exhausted and watch.order and watch.order == self._watches[last].order:
            self.report("same_shuffle", watch.line)

    def _compare_batches(self, watch: _EpochWatch) -> None:
        sums, workers = watch.checksums, watch.workers
        if not sums or None in sums:
            return
        # Workers take turns. Data that never changes at all is a benchmark's, and no mistake.
        if workers > 1 and sums[0] == sums[1] != sums[workers] == sums[workers + 1]:
            self.report("workers_repeat", watch.line, str(workers))
        if watch.has_ranks and not self._has_sent:
            self._has_sent = True
            first = [checksum for checksum in sums[:COMPARED_BATCHES] if checksum is not None]
            self.recording.facts(Facts(batch_checksums=first, batches_line=watch.line and str(watch.line)))


def _order(iterator: LoaderIterator) -> tuple[int, int] | None:
    """All that decides the order of an epoch, if a DistributedSampler shuffles it."""
    sampler = getattr(sampler_of(iterator), "sampler", sampler_of(iterator))
    if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__ and sampler.shuffle:
        return sampler.seed, sampler.epoch
    return None


def _checksum(batch: object) -> int | None:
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
