"""Giving a script the batches that it would have got without workers, when it changes its dataset mid-pass.

Workers have copies of the dataset, and read ahead. So the dataset is looked at before each batch. If it has
changed, what was read ahead is thrown away and read again by new workers. If it keeps changing, as a replay
buffer does, the script's own process takes over for good.
"""

from __future__ import annotations

import copy
import itertools
import mmap
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from gputui.protocol.notices import Topic
from gputui.protocol.speedups import CHANGED_WHILE_READ, COUNTS_ITS_READS
from gputui.speedups.data.dataset_watch import Change, DatasetWatch, VolatileMembers, numbers_of
from gputui.speedups.switchboard import Notify
from gputui.torch_private import loaders as private
from gputui.torch_private.core import LoaderIterator, dataset_of
from gputui.torch_private.loaders import WorkersIterator
from gputui.torch_tools.patching import AnyFunction, wrap

_BATCHES_BETWEEN_CHANGES = 50
"""Starting workers takes a while. It does not pay if the dataset changes more often than this."""
_PASS, _INDICES = "_gputui_pass", "_gputui_indices"
_counts_its_reads: dict[int, mmap.mmap] = {}
"""By a dataset's id, one byte that its workers share with the script's process."""


class Freshness:
    """What is known of one loader that had no workers of its own."""

    passes_begun = 0
    """By all loaders. An evaluation's pass may itself change a dataset that it reads."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.changed_while_read = self.counts_its_reads = self.has_given_up = False
        self.volatile = VolatileMembers()
        if not _counts_its_reads:
            _install()
        _counts_its_reads[id(loader.dataset)] = mmap.mmap(-1, 1)

    def follow(self, loader: DataLoader[Any], iterator: LoaderIterator, notify: Notify) -> None:
        """Call it when a pass has begun."""
        if isinstance(iterator, WorkersIterator):
            vars(iterator)[_PASS] = _Pass(self, loader, notify)


class _Pass:
    """It does not hold its iterator, whose workers must end as soon as the script drops it."""

    def __init__(self, freshness: Freshness, loader: DataLoader[Any], notify: Notify) -> None:
        self.replacement: Any = None
        """The iterator that gives the batches since the dataset changed."""
        self._freshness, self._notify = freshness, notify
        self._settings = copy.copy(loader)
        vars(self._settings).update({private.KEPT_ITERATOR: None}, persistent_workers=False)
        self._watch: DatasetWatch | None = self._new_watch()
        self._passes_begun = Freshness.passes_begun
        self._batches, self._changed_at = 0, -_BATCHES_BETWEEN_CHANGES

    def next_batch(self, iterator: LoaderIterator, fetch: AnyFunction) -> Any:
        if self._watch and (change := self._watch.change()):
            self._catch_up(iterator, change)
        self._passes_begun = Freshness.passes_begun
        source = iterator if self.replacement is None else self.replacement
        if not isinstance(source, WorkersIterator):
            return private.next_data(source)
        indices = vars(source).get(_INDICES)
        try:
            batch = fetch(source)
        except StopIteration:
            raise
        except Exception:  # The script may go on with the next batch.
            if indices:
                indices.popleft()
            raise
        if not self._batches and _counts_its_reads[id(self._settings.dataset)][0]:
            self._freshness.counts_its_reads = True
            self._give_up(iterator, COUNTS_ITS_READS)
            return private.next_data(self.replacement)
        self._batches += 1
        if indices:
            indices.popleft()
        return batch

    def _catch_up(self, iterator: LoaderIterator, change: Change) -> None:
        if change.reaches_the_samples and self._passes_begun == Freshness.passes_begun:
            self._freshness.changed_while_read = True
        can_resume = not isinstance(self._settings.dataset, IterableDataset)
        if change.reaches_the_samples and (change.may_be_late or not can_resume):
            words = f"Leave workers out: {CHANGED_WHILE_READ}. It has trained on some batches from those."
            self._notify(Topic.SPEEDUP_CHANGES_DATA, words)
        if not can_resume:
            self._watch = None if change.reaches_the_samples else self._new_watch()
        elif change.reaches_the_samples and self._batches - self._changed_at < _BATCHES_BETWEEN_CHANGES:
            self._give_up(iterator, CHANGED_WHILE_READ)
        else:
            self._changed_at = self._batches if change.reaches_the_samples else self._changed_at
            self._read_again(iterator)
            self._watch = self._new_watch()

    def _give_up(self, iterator: LoaderIterator, reason: str) -> None:
        self._freshness.has_given_up = True
        self._watch = None
        vars(self._settings).update(WITH_NO_WORKERS)
        self._read_again(iterator)
        self._notify(Topic.SPEEDUP_NOT_APPLIED, f"workers was taken back: {reason}.")

    def _read_again(self, iterator: LoaderIterator) -> None:
        """Replaces the source of the batches, from the first that the script has not had."""
        source = iterator if self.replacement is None else self.replacement
        left = _Indices(itertools.chain(list(vars(source).get(_INDICES, ())), private.indices_left(source)))
        private.end_workers(source)
        loader = copy.copy(self._settings)
        # A generator of its own, so that the script's draws stay as they were.
        seed = torch.Generator().manual_seed(private.base_seed(source) + self._batches + 1)
        vars(loader).update(
            {"batch_sampler" if private.makes_batches(loader) else "sampler": left}, generator=seed
        )
        self.replacement = private.new_iterator(loader)

    def _new_watch(self) -> DatasetWatch:
        return DatasetWatch([self._settings.dataset, self._settings.collate_fn], self._freshness.volatile)


WITH_NO_WORKERS = {
    "num_workers": 0,
    "prefetch_factor": None,
    "persistent_workers": False,
    private.KEPT_ITERATOR: None,
}


class _Indices:
    """What is left of a sampler's pass. torch asks a sampler for its iterator more than once."""

    def __init__(self, left: Iterator[Any]) -> None:
        self._left = left

    def __iter__(self) -> Iterator[Any]:
        return self._left


def was_replaced(iterator: LoaderIterator) -> bool:
    """Whether an iterator's own workers have been ended, so that it cannot serve another pass."""
    return _PASS in vars(iterator) and vars(iterator)[_PASS].replacement is not None


def _install() -> None:
    wrap(WorkersIterator, private.RESET, _reset)
    wrap(WorkersIterator, private.NEXT_INDEX, _next_index)
    wrap(WorkersIterator, private.NEXT_DATA, _next_data)
    wrap(private.MapFetcher, "fetch", _fetch)


def _reset(original: AnyFunction) -> AnyFunction:
    def reset(self: WorkersIterator, *arguments: Any, **options: Any) -> Any:
        if id(dataset_of(self)) in _counts_its_reads:
            vars(self)[_INDICES] = deque()
        return original(self, *arguments, **options)

    return reset


def _next_index(original: AnyFunction) -> AnyFunction:
    def next_index(self: WorkersIterator) -> Any:
        """Notes the indices of each batch that is read ahead."""
        index = original(self)
        if _INDICES in vars(self):
            vars(self)[_INDICES].append(copy.copy(index))  # A sampler may fill one list again and again.
        return index

    return next_index


def _next_data(original: AnyFunction) -> AnyFunction:
    def next_data(self: WorkersIterator) -> Any:
        current = vars(self).get(_PASS)
        return current.next_batch(self, original) if current else original(self)

    return next_data


def _fetch(original: AnyFunction) -> AnyFunction:
    def fetch(self: Any, indices: Any) -> Any:
        """A worker's first batch shows whether the dataset has a number that moves with each sample."""
        flag = _counts_its_reads.get(id(self.dataset))
        if flag is None or "_gputui_has_fetched" in vars(self) or not torch.utils.data.get_worker_info():
            return original(self, indices)
        self._gputui_has_fetched = True
        before = numbers_of(self.dataset)
        batch = original(self, indices)
        after, size = numbers_of(self.dataset), len(indices) if self.auto_collation else 1
        if len(before) == len(after) and any(abs(new - old) == size for old, new in zip(before, after)):
            flag[0] = 1
        return batch

    return fetch
