"""workers: a DataLoader gets a worker for each spare core, keeps them between epochs, and pins batches."""

from __future__ import annotations

import multiprocessing
import os
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from gputui.protocol import resources
from gputui.speedups.data import worker_renewal
from gputui.torch_private import loaders as private

_MOST_WORKERS = 16
_USUAL_PREFETCH = 2
_RAM_OF_A_WORKER_BYTES = 250_000_000
_AMPLE_SHARED_MEMORY_BYTES = 4_000_000_000
"""With less, the size of a batch decides how many workers there is room for."""
_SHARE_OF_THE_ROOM = 0.7
_counts: weakref.WeakKeyDictionary[DataLoader[Any], int] = weakref.WeakKeyDictionary()
"""By loader, the workers that there is room for."""


def why_not(loader: DataLoader[Any]) -> str | None:
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset) and not worker_renewal.shards_itself(dataset):
        return "its IterableDataset does not share itself out, so each worker would repeat all of it"
    if worker_renewal.is_on_a_gpu(dataset):
        return "its dataset lies on the GPU"
    if not loader.num_workers and (method := _start_method()) != "fork":
        return f"its workers would start by {method}, and so run the script's top level again"
    if multiprocessing.current_process().daemon:
        return "it trains in a daemon process, which can have no workers"
    if not _settings(loader)["num_workers"]:
        return "/dev/shm or the job's RAM has no room for a worker's batches"
    if all(getattr(loader, name) == value for name, value in _settings(loader).items()):
        return "the script already uses it"
    return None


def apply(loader: DataLoader[Any]) -> None:
    if not loader.persistent_workers:
        worker_renewal.renew_workers_when_needed(loader)
    # DataLoader refuses to have some of these set once it is made.
    vars(loader).update(_settings(loader) | {private.KEPT_ITERATOR: None})


def _settings(loader: DataLoader[Any]) -> dict[str, Any]:
    return {
        "num_workers": max(loader.num_workers, _room_for_workers(loader)),
        "prefetch_factor": loader.prefetch_factor or _USUAL_PREFETCH,
        "persistent_workers": True,
        "pin_memory": loader.pin_memory or torch.cuda.is_initialized(),
    }


def _start_method() -> str:
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def _room_for_workers(loader: DataLoader[Any]) -> int:
    """In this rank's share of the job's cores, RAM and shared memory."""
    if loader not in _counts:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)
        cores, share = max(resources.cores() // ranks, 1), _SHARE_OF_THE_ROOM / ranks
        # The training loop needs a core, and the thread that pins the batches another.
        spare_cores = max(cores - (2 if cores > 8 else 1), min(cores, 2))
        limits = [_MOST_WORKERS, spare_cores, share * resources.spare_ram_bytes() / _RAM_OF_A_WORKER_BYTES]
        shared_bytes = share * resources.spare_shared_memory_bytes()
        if shared_bytes < _AMPLE_SHARED_MEMORY_BYTES and _start_method() == "fork":
            batches = shared_bytes / max(_batch_bytes(loader), 1) - 2  # The script's, and the one before.
            limits.append(batches / (loader.prefetch_factor or _USUAL_PREFETCH))
        _counts[loader] = max(int(min(limits)), 0)
    return _counts[loader]


def _batch_bytes(loader: DataLoader[Any]) -> int:
    """By one sample. A worker reads it, so that the script's dataset and its generators stay as they are."""
    dataset, collate, is_batched = loader.dataset, loader.collate_fn, loader.batch_sampler is not None

    def size_of(sample: Any) -> int:
        batch = collate([sample] if is_batched else sample)
        leaves = private.tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))

    one_by_one = DataLoader(dataset, None, num_workers=1, collate_fn=size_of, generator=torch.Generator())
    iterator = private.new_iterator(one_by_one)
    try:
        return int(private.next_data(iterator)) * (getattr(loader.batch_sampler, "batch_size", None) or 1)
    except Exception:  # Its indices are not numbers. The script's own pass will show any real error.
        return 0
    finally:
        private.end_workers(iterator)
