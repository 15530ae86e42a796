"""workers for an IterableDataset that shares itself out. They cannot be changed in the middle of a pass."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils.data import DataLoader

from gputui.protocol.notices import Topic
from gputui.protocol.speedups import SpeedUp
from gputui.speedups.data import batches, worker_pool, workers
from gputui.speedups.data.dataset_watch import DatasetWatch, VolatileMembers
from gputui.speedups.data.forks import Fork, ForkError
from gputui.speedups.data.reader import Reader
from gputui.speedups.switchboard import Switchboard
from gputui.torch_private import loaders as private
from gputui.torch_private.core import LoaderIterator
from gputui.torch_tools.patching import AnyFunction

_PATIENCE_S = 30


class Stream:
    def __init__(self, board: Switchboard, loader: DataLoader[Any]) -> None:
        self._board, self._reader = board, Reader.of(loader)
        room = workers.room_for_workers(self._reader, _batch_bytes(loader))
        self.count = max(min(workers.one_for_each_core(), room), loader.num_workers)
        self._volatile = VolatileMembers()
        self._watch: DatasetWatch | None = None
        if not self.count:
            board.notify(SpeedUp.WORKERS, f"was not applied: {workers.NO_ROOM}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of its loader starts afresh.

    def with_workers(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """A copy of the loader, for one pass."""
        if not self.count:
            return loader
        self._board.cannot_pause.add(SpeedUp.WORKERS)
        self._board.inexact.add(SpeedUp.WORKERS)
        self._board.use(SpeedUp.WORKERS)
        if not loader.num_workers:
            self._watch = DatasetWatch(self._reader.roots, self._volatile)
        return private.with_settings(
            loader,
            num_workers=self.count,
            prefetch_factor=loader.prefetch_factor or worker_pool.USUAL_PREFETCH,
            pin_memory=loader.pin_memory or torch.cuda.is_initialized(),
        )

    def next_batch(self, iterator: LoaderIterator, plain: AnyFunction) -> Any:
        if self._watch and (change := self._watch.change()) and change.reaches_the_samples:
            self._watch = None
            self._board.job.notice(Topic.SPEEDUP_CHANGES_DATA, workers.TRAINED_ON_OLD_BATCHES)
        return plain(iterator)


def _batch_bytes(loader: DataLoader[Any]) -> int:
    """0 if it cannot be told. The script's own pass will show any real error."""
    fork = Fork(functools.partial(_first_batch_bytes, loader))
    try:
        return fork.result() if fork.has_ended(_PATIENCE_S) else 0
    except ForkError:
        return 0


def _first_batch_bytes(loader: DataLoader[Any]) -> int:
    Reader.of(loader).prepare_fork()
    in_process = private.with_settings(loader, num_workers=0, timeout=0, pin_memory=False)
    return batches.bytes_in(private.next_data(private.InProcessIterator(in_process)))
