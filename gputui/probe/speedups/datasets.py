"""What keeps the data the same when a loader gets workers.

A worker has its own copy of the dataset, and workers that stay all feed one iterator. So a loader gets new
workers if the script has changed its dataset, or starts a second pass while it still reads the first.
"""

from __future__ import annotations

import itertools
import sys
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Dataset

_MOST_LOOKED_AT = 200
"""Of a long list or a large array, so many evenly spread items stand for all."""
_DEEPEST = 4
_REFERENCES_TO_A_DROPPED_ITERATOR = 2
"""The loader's, and the argument of `getrefcount`."""

_states: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
"""For each loader that was given workers, its dataset's state when its latest pass began."""
_renewed: weakref.WeakSet[Any] = weakref.WeakSet()


def shards_itself(dataset: Any) -> bool:
    """Whether one of its methods asks which worker it is in."""
    classes = [kind for kind in type(dataset).__mro__ if not kind.__module__.startswith("torch.")]
    codes = [getattr(member, "__code__", None) for kind in classes for member in vars(kind).values()]
    return any("get_worker_info" in code.co_names for code in codes if code)


def is_on_a_gpu(dataset: Any) -> bool:
    """A forked worker could not read it there."""
    return any(isinstance(part, torch.Tensor) and not part.is_cpu for part in _parts(dataset))


def keep_workers_true(loader: Any) -> None:
    _states[loader] = None


def needed_new_workers(loader: Any) -> bool:
    return loader in _renewed


def before_a_pass(loader: Any) -> None:
    if loader not in _states:
        return
    before, _states[loader] = _states[loader], _state(loader)
    if loader._iterator is not None and (before != _states[loader] or _is_still_read(loader)):
        loader._iterator = None
        _renewed.add(loader)


def _is_still_read(loader: Any) -> bool:
    if sys.getrefcount(loader._iterator) <= _REFERENCES_TO_A_DROPPED_ITERATOR:
        return False
    try:
        return bool(loader._iterator._num_yielded < len(loader))
    except TypeError:  # It has no length.
        return bool(loader._iterator._tasks_outstanding)


def _state(loader: Any) -> list[object]:
    return [_summary(part) for root in (loader.dataset, loader.collate_fn) for part in _parts(root)]


def _parts(value: Any, depth: int = 0) -> Iterator[Any]:
    """A value, and a sample of what it holds."""
    yield value
    if depth == _DEEPEST or _is_an_array(value):
        return
    if isinstance(value, (list, tuple)):
        inner = list(value[:: len(value) // _MOST_LOOKED_AT + 1])
    elif isinstance(value, dict):
        inner = list(itertools.islice(value.values(), _MOST_LOOKED_AT))
    else:
        is_looked_into = depth < 2 or isinstance(value, Dataset)
        inner = list(getattr(value, "__dict__", {}).values()) if is_looked_into else []
    is_long = len(inner) > 20 and isinstance(value, (list, tuple, dict))
    for one in inner:
        # A dataset inside another is as near to the loader as that one.
        yield from _parts(one, 1 if isinstance(one, Dataset) and depth < 3 and not is_long else depth + 1)


def _is_an_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray"


def _summary(value: Any) -> object:
    if isinstance(value, (int, float, str, bytes)):
        return repr(value)
    if isinstance(value, (list, tuple, dict)):
        return id(value), len(value)
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if _is_an_array(value) and value.size:
        return id(value), zlib.crc32(value.flat[:: value.size // _MOST_LOOKED_AT + 1].tobytes())
    return id(value)
