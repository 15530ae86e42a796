"""For the speed-ups for data. Without one of these none is applied, and a notice says so."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import attrgetter, methodcaller
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling, worker
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from gputui.torch_private.core import LoaderIterator

WorkersIterator, InProcessIterator = _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter
NEW_ITERATOR = "_get_iterator"
NEXT_INDEX, NEXT_DATA = "_next_index", "_next_data"
"""The iterator's methods that take the sampler's next indices, and the next batch."""

next_data: Callable[[LoaderIterator], Any] = methodcaller(NEXT_DATA)
indices_left: Callable[[LoaderIterator], Iterator[Any]] = attrgetter("_sampler_iter")
base_seed: Callable[[LoaderIterator], int] = attrgetter("_base_seed")
pins: Callable[[LoaderIterator], bool] = attrgetter("_pin_memory")
end_workers: Callable[[LoaderIterator], None] = methodcaller("_shutdown_workers")


def set_indices_left(iterator: Any, indices: Iterator[Any]) -> None:
    iterator._sampler_iter = indices


def request_batch(iterator: Any, index: Any) -> None:
    """Gives the next worker in turn the indices of one batch."""
    iterator._sampler_iter = iter([index])
    iterator._try_put_index()


def pinned(batch: Any) -> Any:
    return pin_memory(batch)


def keep_deaths_quiet(iterator: Any) -> None:
    """Otherwise a worker's death raises an error in whatever line the script is at."""
    signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]
    iterator._worker_pids_set = False


def pose_as_worker(dataset: Any, count: int) -> None:
    """Makes `get_worker_info` answer in this process as it does in a loader's first worker."""
    worker._worker_info = worker.WorkerInfo(id=0, num_workers=count, seed=0, dataset=dataset)


def with_settings(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    """A copy, from which to make an iterator. A loader refuses to have most settings changed."""
    copy: DataLoader[Any] = object.__new__(DataLoader)
    vars(copy).update(vars(loader), _iterator=None, **settings)
    return copy


def set_timeout(iterator: Any, seconds: float) -> None:
    """After which `next_data` raises, if no batch has come."""
    iterator._timeout = seconds
