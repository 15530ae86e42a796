"""Counting the samples that a step trained on, where DataLoaders show their batch sizes.

Each backward pass takes a batch from every loader that feeds the training. Some frameworks fetch ahead, so
what is left after a loader's first step is taken as its lookahead. Whatever piles up beyond that was trained
on too, as when a step fetches twice.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from gputui.torch_private.core import LoaderIterator, batches_given, dataset_of, sampler_of

_EPOCH = "_gputui_epoch"
"""The attribute under which a loader's iterator holds its Epoch."""
_UNKNOWN_SIZE = 0
_STEPS_TO_RESTART = 3
"""A loader that ran beside another has so many steps to start its next epoch."""


class Epoch:
    """One pass through a loader."""

    def __init__(self, iterator: LoaderIterator) -> None:
        sampler = sampler_of(iterator)
        self.iterator = weakref.ref(iterator)
        self.dataset = id(dataset_of(iterator))
        self.size: int = getattr(sampler, "batch_size", None) or _UNKNOWN_SIZE
        if getattr(sampler, "split_batches", False):  # Accelerate's sampler then has the size for all ranks.
            self.size //= sampler.num_processes
        self.shards: int | None = _shards(sampler)
        cutter = type(getattr(sampler, "batch_sampler", sampler))  # Accelerate wraps the script's.
        self.size_is_sure = getattr(cutter, "__iter__", None) is torch.utils.data.BatchSampler.__iter__
        """False for a script's own sampler of batches, whose `batch_size` may be only the largest."""
        self.size_is_wrong = False
        self.waiting: deque[int] = deque(maxlen=4096)
        self.lookahead: int | None = None
        self.fetched_with_grad = torch.is_grad_enabled()
        self.exhausted = False
        self.trained_on = False
        self.ran_beside_another = False

    @property
    def is_over(self) -> bool:
        return self.exhausted or self.iterator() is None

    def feeds_training(self) -> bool:
        """Whether a pass that comes now trains on it. An evaluation's epoch lies between two passes.

        So a loader that is read at every step outside `no_grad` counts as training data.
        """
        if self.trained_on:
            return True
        return self.fetched_with_grad and not self.is_over

    @property
    def is_a_peek(self) -> bool:
        """Whether it was started for one batch, as in next(iter(loader))."""
        is_dropped = self.iterator() is None and not (self.exhausted or self.trained_on)
        return is_dropped and self.fetched_with_grad and len(self.waiting) == 1


class Batches:
    def __init__(self) -> None:
        self.data_shards: int | None = None
        """Into how many parts the training's sampler cuts the data for the ranks, if it does."""
        self.countable = True
        """False once a sampler's size has proved wrong, or batches may outlast their loader."""
        self.has_counted = False
        """Whether a loader has ever shown a step's samples."""
        self.epochs: deque[Epoch] = deque(maxlen=64)
        """Those that have fetched, and are not known to be done with."""
        self._datasets: set[int] = set()
        """Those that have been trained on."""
        self._awaited: dict[int, int] = {}
        """The datasets whose next epoch is due, and the steps since their last."""
        self._peeked: list[int] = []
        """The datasets that were peeked at before the last pass."""
        self._used: list[int] = []

    def fetched(self, iterator: LoaderIterator, batch: object) -> Epoch:
        epoch: Epoch | None = iterator.__dict__.get(_EPOCH)
        if epoch is None:
            epoch = iterator.__dict__[_EPOCH] = Epoch(iterator)
            self._awaited.pop(epoch.dataset, None)
        if epoch not in self.epochs:
            self.epochs.append(epoch)
        rows = _rows(batch)
        # With torch's sampler only the last batch can be short, and a short first axis is not the batch's.
        is_short_last = bool(rows and rows < epoch.size and _is_last(iterator))
        epoch.waiting.append(rows if rows and is_short_last else epoch.size)
        if not (epoch.size_is_sure or is_short_last) and rows not in (None, epoch.size):
            epoch.size_is_wrong = True
        return epoch

    def exhausted(self, iterator: LoaderIterator) -> None:
        # With persistent workers the same iterator runs the next epoch.
        if epoch := iterator.__dict__.pop(_EPOCH, None):
            epoch.exhausted = True

    def has_trained_on(self, iterator: LoaderIterator) -> bool:
        return id(dataset_of(iterator)) in self._datasets

    def used(self) -> None:
        """Counts what a backward pass has trained on."""
        if not self.epochs:
            return
        if len(self.epochs) == 1 and (only := self.epochs[0]).trained_on and only.waiting:  # Nearly always.
            self._peeked = []
            self._use(only)
            return
        feeding = [epoch for epoch in self.epochs if epoch.waiting and epoch.feeds_training()]
        # Beside another loader, a peek is for an evaluation unless it comes with every pass.
        peeks = [epoch for epoch in self.epochs if epoch.is_a_peek]
        feeding += [epoch for epoch in peeks if not feeding or epoch.dataset in self._peeked]
        self._peeked = [epoch.dataset for epoch in peeks]
        for epoch in peeks:
            if epoch not in feeding:
                epoch.waiting.clear()
        latest = self.epochs[-1]
        # A framework may fetch all of a tiny dataset ahead, and a script may fetch under no_grad.
        if not feeding and latest.waiting and (latest.dataset in self._datasets or not self._datasets):
            feeding = [latest]
        for epoch in feeding:
            self._use(epoch)
            if len(feeding) > 1 and any(other.dataset != epoch.dataset for other in feeding):
                epoch.ran_beside_another = True

    def _use(self, epoch: Epoch) -> None:
        self._used.append(epoch.waiting.popleft())
        if epoch.size_is_wrong:
            self.countable = False
        if not epoch.trained_on:
            epoch.trained_on = True
            self.data_shards = epoch.shards
            self._datasets.add(epoch.dataset)

    def count_used(self) -> int:
        """How many batches the passes since the last update have trained on."""
        return len(self._used)

    def forget_used(self) -> None:
        self._used = []

    def take(self) -> int:
        """The samples of the passes since the last call, or 0 if they are not known."""
        if not self.epochs:
            return 0
        for epoch in tuple(self.epochs):
            if epoch.trained_on and len(epoch.waiting) != epoch.lookahead:
                self._take_surplus(epoch)
            if not epoch.trained_on or (epoch.is_over and not (epoch.exhausted and epoch.waiting)):
                self._drop(epoch)
        used, self._used = self._used, []
        if self._awaited and used:
            self._awaited = {dataset: steps + 1 for dataset, steps in self._awaited.items()}
            self.countable = self.countable and max(self._awaited.values()) <= _STEPS_TO_RESTART
        samples = 0 if _UNKNOWN_SIZE in used else sum(used)
        if samples:
            self.has_counted = True
        return samples

    def _take_surplus(self, epoch: Epoch) -> None:
        if epoch.lookahead is None:
            epoch.lookahead = len(epoch.waiting)
        while len(epoch.waiting) > epoch.lookahead:
            self._used.append(epoch.waiting.popleft())

    def _drop(self, epoch: Epoch) -> None:
        self.epochs.remove(epoch)
        epoch.waiting.clear()
        has_restarted = any(other.dataset == epoch.dataset for other in self.epochs)
        other_goes_on = any(other.ran_beside_another and not other.is_over for other in self.epochs)
        if epoch.exhausted and epoch.ran_beside_another and other_goes_on and not has_restarted:
            self._awaited[epoch.dataset] = 0


def _shards(batch_sampler: Any) -> int | None:
    """From torch's DistributedSampler, or from accelerate's sampler of batches."""
    sampler = getattr(batch_sampler, "sampler", batch_sampler)
    shards = getattr(batch_sampler, "num_processes", None) or getattr(sampler, "num_replicas", None)
    return shards if isinstance(shards, int) and shards > 1 else None


def _rows(batch: object) -> int | None:
    while type(batch) is not torch.Tensor and isinstance(batch, (list, tuple, Mapping)) and batch:
        batch = next(iter(batch.values())) if isinstance(batch, Mapping) else batch[0]
    shape = getattr(batch, "shape", None)
    return shape[0] if shape else None


def _is_last(iterator: LoaderIterator) -> bool:
    try:
        return bool(batches_given(iterator) == len(iterator))
    except TypeError:
        return True
