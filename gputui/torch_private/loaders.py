"""For the speed-ups for data. Without one of these none is applied, and a notice says so."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import attrgetter, methodcaller
from typing import Any

from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils.data import DataLoader
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from gputui.torch_private.core import LoaderIterator

WorkersIterator = _MultiProcessingDataLoaderIter
MapFetcher = _MapDatasetFetcher
RESET, NEXT_INDEX, NEXT_DATA = "_reset", "_next_index", "_next_data"
"""The iterator's methods that start a pass, give a worker its next indices, and take the next batch."""
KEPT_ITERATOR = "_iterator"
"""The loader's attribute for the iterator whose workers stay between passes."""

kept_iterator: Callable[[DataLoader[Any]], Any] = attrgetter(KEPT_ITERATOR)
new_iterator: Callable[[DataLoader[Any]], LoaderIterator] = methodcaller("_get_iterator")
makes_batches: Callable[[DataLoader[Any]], bool] = attrgetter("_auto_collation")
next_data: Callable[[LoaderIterator], Any] = methodcaller(NEXT_DATA)
indices_left: Callable[[LoaderIterator], Iterator[Any]] = attrgetter("_sampler_iter")
base_seed: Callable[[LoaderIterator], int] = attrgetter("_base_seed")
batches_under_way: Callable[[LoaderIterator], int] = attrgetter("_tasks_outstanding")
end_workers: Callable[[LoaderIterator], None] = methodcaller("_shutdown_workers")
