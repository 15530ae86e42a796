"""What keeps the data the same when a loader gets workers.

A worker has its own copy of the dataset, and workers that stay all feed one iterator. So a loader gets new
workers if the script has changed its dataset, or starts a second pass while it still reads the first. After a
long epoch it gets them in any case, as that costs little and no change can then be missed. fresh_batches.py
sees to a change in the middle of a pass.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

from gputui.speedups.data import fingerprints
from gputui.speedups.data.fresh_batches import WITH_NO_WORKERS, Freshness, was_replaced
from gputui.speedups.switchboard import Notify
from gputui.torch_private import loaders as private
from gputui.torch_private.core import LoaderIterator, batches_given

_LONG_EPOCH_S = 20
_REFERENCES_TO_A_DROPPED_ITERATOR = 2
"""The loader's, and the argument of `getrefcount`."""


@dataclass
class _History:
    state: object = None
    """That of the dataset when the latest pass began."""
    began_at: float = 0
    kept: bool = False
    renewed: bool = False
    freshness: Freshness | None = None
    """If the loader had no workers of its own."""


_histories: weakref.WeakKeyDictionary[DataLoader[Any], _History] = weakref.WeakKeyDictionary()


def source_of(loader: DataLoader[Any]) -> tuple[int, int]:
    """The same for two loaders that make their batches by the same code."""
    dataset = loader.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return id(dataset), id(loader.collate_fn)


def shards_itself(dataset: object) -> bool:
    """Whether one of its methods asks which worker it is in."""
    classes = [kind for kind in type(dataset).__mro__ if not kind.__module__.startswith("torch.")]
    codes = [getattr(member, "__code__", None) for kind in classes for member in vars(kind).values()]
    return any("get_worker_info" in code.co_names for code in codes if code)


def is_on_a_gpu(dataset: object) -> bool:
    """A forked worker could not read it there."""
    return any(isinstance(part, torch.Tensor) and not part.is_cpu for part in fingerprints.parts([dataset]))


def renew_workers_when_needed(loader: DataLoader[Any]) -> None:
    _histories[loader] = _History(freshness=None if loader.num_workers else Freshness(loader))


def kept_its_workers(loader: DataLoader[Any]) -> bool:
    """Whether they have stayed from one epoch to the next, and never had to go."""
    history = _histories.get(loader)
    return history is not None and history.kept and not history.renewed


def freshness_of(loader: DataLoader[Any]) -> Freshness | None:
    history = _histories.get(loader)
    return history.freshness if history else None


def before_a_pass(loader: DataLoader[Any]) -> None:
    Freshness.passes_begun += 1
    history = _histories.get(loader)
    if history is None:
        return
    if history.freshness and history.freshness.has_given_up:
        vars(loader).update(WITH_NO_WORKERS)
        return
    state, now = fingerprints.state_of([loader.dataset, loader.collate_fn]), time.monotonic()
    if private.kept_iterator(loader) is not None:
        if state != history.state or _is_still_read(loader) or was_replaced(private.kept_iterator(loader)):
            history.renewed = True
            setattr(loader, private.KEPT_ITERATOR, None)
        elif now - history.began_at > _LONG_EPOCH_S:
            setattr(loader, private.KEPT_ITERATOR, None)
        else:
            history.kept = history.kept or batches_given(private.kept_iterator(loader)) > 1
    history.state, history.began_at = state, now


def after_a_pass_has_begun(loader: DataLoader[Any], iterator: LoaderIterator, notify: Notify) -> None:
    if freshness := freshness_of(loader):
        freshness.follow(loader, iterator, notify)
    # Before torch 2.13, a script would wait at its exit for 5 s for each worker that stays and pins.
    if loader in _histories:
        atexit.unregister(_end_the_workers)
        atexit.register(_end_the_workers, os.getpid())  # After torch's own function, and so run before it.


def _end_the_workers(process: int) -> None:
    for loader in list(_histories) if process == os.getpid() else ():
        if (iterator := private.kept_iterator(loader)) is not None:
            private.end_workers(iterator)


def _is_still_read(loader: DataLoader[Any]) -> bool:
    if sys.getrefcount(private.kept_iterator(loader)) <= _REFERENCES_TO_A_DROPPED_ITERATOR:
        return False
    try:
        return bool(batches_given(private.kept_iterator(loader)) < len(loader))
    except TypeError:  # It has no length.
        return bool(private.batches_under_way(private.kept_iterator(loader)))
