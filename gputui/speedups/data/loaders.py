"""Meets a script's DataLoaders as each begins a pass, and applies the speed-ups for data to them."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe, Subset

from gputui.protocol.speedups import SpeedUp
from gputui.speedups.data import cache, forks, workers
from gputui.speedups.data.passes import LATEST_INDEX, Pass
from gputui.speedups.data.reader import Reader
from gputui.speedups.data.source import DataSource
from gputui.speedups.data.streams import Stream
from gputui.speedups.data.supply import Supply
from gputui.speedups.switchboard import Switchboard
from gputui.torch_private import loaders as private
from gputui.torch_private.core import LoaderIterator
from gputui.torch_tools.patching import AnyFunction, HookedCall, Patches, is_traced, never_compiled
from gputui.torch_tools.process import in_data_worker

_SUPPLY = "_gputui_supply"
"""The attribute under which a loader holds its Supply, or its Stream. A dataset may refer to its loader."""
_PASS = "_gputui_pass"
"""The attribute under which a loader's iterator holds its Pass, or its Stream."""
_ITERATORS = (private.InProcessIterator, private.WorkersIterator)
_CACHES_WITHOUT_A_LOADER = 2
"""A script may make its loaders for training and for validation anew in each epoch."""


class Loaders:
    def __init__(self, board: Switchboard, patches: Patches, is_starting: Callable[[], bool]) -> None:
        """`is_starting` says whether a training is in its first few steps, or has yet to begin."""
        self._board, self._is_starting = board, is_starting
        self._supplies: weakref.WeakSet[Supply] = weakref.WeakSet()
        self._trained_on: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._origins: set[tuple[type, int]] = set()
        """Those of the loaders that were read as training began. A script may make new ones each epoch."""
        self._with_caches: deque[Supply] = deque(maxlen=_CACHES_WITHOUT_A_LOADER)
        self._acts = not board.wanted.isdisjoint((SpeedUp.WORKERS, SpeedUp.CACHE_DATA))
        patches.listen(DataLoader, "__iter__", before=self._pass_begins, after=self._pass_began)
        if self._acts:
            never_compiled(Pass.next_batch, with_callees=True)
            never_compiled(Stream.next_batch, with_callees=True)
            patches.wrap(DataLoader, private.NEW_ITERATOR, self._new_iterator)
            patches.wrap(private.WorkersIterator, private.NEXT_INDEX, _next_index)
            patches.on_undo(self._with_caches.clear)
            for kind in _ITERATORS:
                patches.wrap(kind, private.NEXT_DATA, _next_data)

    def _pass_begins(self, call: HookedCall) -> None:
        loader = call.instance
        if _is_in_a_fork():
            return
        reader = Reader.of(loader)
        supply = self._supply_for(loader, reader) if self._acts else None
        # An evaluation's loader gets no workers, as a short trial may never have seen it.
        if torch.is_grad_enabled() and loader not in self._trained_on:
            self._meet_for_training(loader, reader, supply)
        if supply and supply.may_act:
            supply.pass_begins()

    def _supply_for(self, loader: DataLoader[Any], reader: Reader) -> Supply | None:
        if _why_neither(loader) or isinstance(loader.dataset, IterableDataset):
            return None
        supply: Supply | None = vars(loader).get(_SUPPLY)
        if not (supply and supply in self._supplies and supply.source.reader.is_same(reader)):
            others = () if reader.workers_stay else self._supplies  # Those have a dataset of their own.
            supply = next((other for other in others if other.source.reader.is_same(reader)), None)
            supply = supply or Supply(DataSource(self._board, reader), self._with_caches)
            vars(loader)[_SUPPLY] = supply
            self._supplies.add(supply)
        return supply

    def _meet_for_training(self, loader: DataLoader[Any], reader: Reader, supply: Supply | None) -> None:
        board, neither, origin = self._board, _why_neither(loader), _origin_of(loader)
        if self._is_starting():
            self._origins.add(origin)
            reason = neither or cache.why_not(reader)
            if not (reason or board.is_auto) and supply and supply.cache:
                supply.cache.is_asked_for = True  # It says whether it fits once it has read a batch.
            else:
                board.fits(SpeedUp.CACHE_DATA, reason)
        elif SpeedUp.WORKERS not in board.wanted or not (board.is_auto or origin in self._origins):
            return
        elif board.is_auto:  # A script may make a loader in every step, so none is looked at until it waits.
            if supply and supply.workers is None:
                supply.workers = workers.Workers(supply.source)
            return
        self._trained_on.add(loader)
        reason = neither or workers.why_not(
            reader, is_auto=SpeedUp.WORKERS not in board.named and board.is_auto
        )
        if not (reason or board.is_auto) and _has_all_that_workers_gives(loader):
            reason = "the script already uses it"
        if board.fits(SpeedUp.WORKERS, reason) and SpeedUp.WORKERS in board.wanted:
            if supply is None:
                vars(loader)[_SUPPLY] = Stream(board, loader)
            elif supply.workers is None:
                supply.workers = workers.Workers(supply.source)

    def _new_iterator(self, original: AnyFunction) -> AnyFunction:
        def new_iterator(loader: DataLoader[Any]) -> Any:
            supply = None if is_traced() or _is_in_a_fork() else vars(loader).get(_SUPPLY)
            if isinstance(supply, Stream):
                iterator = original(supply.with_workers(loader))
                setattr(iterator, _PASS, supply)
                return iterator
            if not (supply and loader.num_workers and not loader.persistent_workers and supply.is_ready()):
                return original(loader)
            iterator = private.InProcessIterator(private.with_settings(loader, num_workers=0, timeout=0))
            vars(iterator)[_PASS] = current = Pass(supply, iterator)
            current.start_without_workers(iterator)
            return iterator

        return new_iterator

    def _pass_began(self, call: HookedCall) -> None:
        loader, iterator = call.instance, call.result
        supply = vars(loader).get(_SUPPLY)
        if isinstance(supply, Supply) and type(iterator) in _ITERATORS and not _is_in_a_fork():
            if loader.persistent_workers:
                vars(iterator).pop(_PASS, None)
            if supply.may_act and _PASS not in vars(iterator):
                vars(iterator)[_PASS] = Pass(supply, iterator)


def _is_in_a_fork() -> bool:
    return in_data_worker() or forks.is_inside()


def _next_index(original: AnyFunction) -> AnyFunction:
    def next_index(iterator: LoaderIterator) -> Any:
        index = iterator.__dict__[LATEST_INDEX] = original(iterator)
        return index

    return next_index


def _next_data(original: AnyFunction) -> AnyFunction:
    def next_data(iterator: LoaderIterator) -> Any:
        current = iterator.__dict__.get(_PASS)
        return current.next_batch(iterator, original) if current else original(iterator)

    return next_data


def _why_neither(loader: DataLoader[Any]) -> str | None:
    if getattr(type(loader), private.NEW_ITERATOR) is not getattr(DataLoader, private.NEW_ITERATOR):
        return "its loader has an iterator of its own"
    if isinstance(loader.dataset, (IterDataPipe, MapDataPipe)):
        return "it reads a DataPipe"
    return None if getattr(loader, "in_order", True) else "its loader gives batches in any order"


def _has_all_that_workers_gives(loader: DataLoader[Any]) -> bool:
    pins = loader.pin_memory or not torch.cuda.is_initialized()
    return loader.persistent_workers and pins and loader.num_workers >= workers.one_for_each_core()


def _origin_of(loader: DataLoader[Any]) -> tuple[type, int]:
    """The same for two loaders that make their batches by the same code."""
    dataset = loader.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return type(dataset), id(loader.collate_fn)


def workers_behind(iterator: LoaderIterator) -> LoaderIterator:
    """The iterator whose workers read the batches of one of the script's, which may be that itself."""
    current = vars(iterator).get(_PASS)
    added: LoaderIterator = (
        current.added.iterator if isinstance(current, Pass) and current.added else iterator
    )
    return added
