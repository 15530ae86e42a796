"""workers: a DataLoader gets a worker for each spare core, keeps them between epochs, and pins batches."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.utils.data import IterableDataset

from gputui.probe.speedups import datasets

_MOST_WORKERS = 16
_USUAL_PREFETCH = 2


def why_not(loader: Any) -> str | None:
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset) and not datasets.shards_itself(dataset):
        return "its IterableDataset does not share itself out, so each worker would repeat all of it"
    if datasets.is_on_a_gpu(dataset):
        return "its dataset lies on the GPU"
    if all(getattr(loader, name) == value for name, value in _settings(loader).items()):
        return "the script already uses it"
    return None


def apply(loader: Any) -> None:
    if not loader.persistent_workers:
        datasets.renew_workers_when_needed(loader)
    # DataLoader refuses to have some of these set once it is made.
    vars(loader).update(_settings(loader), _iterator=None)


def arguments(loader: Any, changed_at: int | None) -> str:
    """Its settings by hand. `changed_at` is a line of the training loop that may change its dataset."""
    stay = datasets.kept_its_workers(loader) and not changed_at
    settings = _settings(loader) | {"persistent_workers": stay}
    return ", ".join(f"{name}={value}" for name, value in settings.items() if value)


def notes(loader: Any, changed_at: int | None) -> list[str]:
    if not datasets.kept_its_workers(loader):
        return []
    if changed_at:
        return [f"# No persistent_workers, as line {changed_at} may change the dataset. So this gains less."]
    return ["# Leave persistent_workers out if the dataset ever changes between epochs."]


def _settings(loader: Any) -> dict[str, Any]:
    return {
        "num_workers": max(loader.num_workers, _workers_for_a_rank()),
        "prefetch_factor": loader.prefetch_factor or _USUAL_PREFETCH,
        "persistent_workers": True,
        "pin_memory": loader.pin_memory or torch.cuda.is_initialized(),
    }


def _workers_for_a_rank() -> int:
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)
    cores = max(_cores() // ranks, 1)
    # The training loop needs a core, and the thread that pins the batches another.
    spare = cores - (2 if cores > 8 else 1)
    return min(max(spare, min(cores, 2)), _MOST_WORKERS)


def _cores() -> int:
    """The cores that the process may use. A container may see far more than its quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return cores
    return min(cores, max(round(quota / period), 1))
