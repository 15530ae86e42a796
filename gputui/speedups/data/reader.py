"""How a loader turns indices into a batch, and what this rank has to spare for doing so faster."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from gputui.protocol import resources
from gputui.torch_private import loaders as private


class Reader(NamedTuple):
    """It does not hold the loader, which must be freed when the script drops it."""

    dataset: Any
    collate: Callable[[Any], Any]
    makes_batches: bool
    """If not, an index is that of one sample, which is collated by itself."""
    workers: int
    prefetch_factor: int | None
    workers_stay: bool
    start_worker: Callable[[int], None] | None
    context: Any

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> Reader:
        return cls(
            loader.dataset,
            loader.collate_fn,
            loader.batch_sampler is not None,
            loader.num_workers,
            loader.prefetch_factor,
            loader.persistent_workers,
            loader.worker_init_fn,
            loader.multiprocessing_context,
        )

    def is_same(self, other: Reader) -> bool:
        return self.dataset is other.dataset and self[1:] == other[1:]

    @property
    def roots(self) -> list[Any]:
        return [self.dataset, self.collate]

    @property
    def read_ahead(self) -> int:
        """How many batches the script's own workers are asked for before the script wants them."""
        return self.workers * (self.prefetch_factor or 0)

    def keys(self, index: Any) -> list[Any]:
        return list(index) if self.makes_batches else [index]

    def samples(self, keys: list[Any]) -> Any:
        if self.makes_batches and getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(keys)
        return [self.dataset[key] for key in keys]

    def collated(self, samples: Any) -> Any:
        return self.collate(samples if self.makes_batches else samples[0])

    def batch(self, index: Any) -> Any:
        return self.collated(self.samples(index if self.makes_batches else [index]))

    def prepare_fork(self) -> None:
        """Makes a fork read as the script does. Its dataset may open its files in `worker_init_fn`."""
        if self.workers:
            private.pose_as_worker(self.dataset, self.workers)
            if self.start_worker:
                self.start_worker(0)


def asks_for_its_worker(dataset: object) -> bool:
    """Whether one of its methods asks which worker it is in."""
    classes = [kind for kind in type(dataset).__mro__ if not kind.__module__.startswith("torch.")]
    codes = [getattr(member, "__code__", None) for kind in classes for member in vars(kind).values()]
    return any("get_worker_info" in code.co_names for code in codes if code)


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)


def spare_cores() -> int:
    """The training loop needs a core, and the thread that pins the batches another."""
    cores = max(resources.cores() // local_ranks(), 1)
    return max(cores - (2 if cores > 8 else 1), min(cores, 2))
