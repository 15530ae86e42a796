"""A snapshot of only what a dataset's samples are made from.

A change in it rules workers out, so it is narrower than the snapshot that only renews them. It follows the
methods and attributes that the code for reading names. So a step counter in the script's settings is no
part of it, and nor are the insides of other libraries' objects.
"""

from __future__ import annotations

import functools
from collections import deque
from types import CodeType, FunctionType
from typing import Any

from torch.utils.data import Dataset

from gputui.probe.speedups import snapshots

_READERS = frozenset(
    {"__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__call__", "forward"}
)
_CONTAINERS = (list, tuple, dict, deque)
_MANY_ITEMS = 50


def state_of(dataset: Any) -> list[object]:
    names = _READERS
    while True:
        parts = snapshots.parts([dataset], functools.partial(_inside, names))
        functions = [one for one in parts if isinstance(one, FunctionType) and snapshots.is_the_users(one)]
        found = names.union(*(_names_in(one.__code__) for one in functions))
        if found == names:
            return [snapshots.summary(part) for part in parts if _is_a_value(part)]
        names = found


def _inside(names: frozenset[str], value: Any) -> list[Any]:
    if isinstance(value, (*_CONTAINERS, FunctionType)):
        return snapshots.inside(value)
    if isinstance(value, type):
        if not snapshots.is_a_class_of_the_users(value):
            return []
        return [*(member for name, member in vars(value).items() if name in names), *value.__bases__]
    if isinstance(value, property):
        return [value.fget]
    if not (isinstance(value, Dataset) or snapshots.is_a_class_of_the_users(type(value))):
        return []
    members = getattr(value, "__dict__", {})
    # A write to a large array can be missed, but not the position that a buffer keeps beside it.
    takes_all = isinstance(value, Dataset) or any(map(_is_large, members.values()))
    return [type(value), *(member for name, member in members.items() if takes_all or name in names)]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(one) for one in code.co_consts if isinstance(one, CodeType))
    return set(code.co_names).union(*inner)


def _is_large(value: Any) -> bool:
    return snapshots.is_an_array(value) or (isinstance(value, _CONTAINERS) and len(value) > _MANY_ITEMS)


def _is_a_value(part: Any) -> bool:
    """Neither None nor a library's object, since a dataset may open its file only when it is first read."""
    is_data = isinstance(part, (int, float, str, bytes, *_CONTAINERS)) or snapshots.is_an_array(part)
    return is_data or snapshots.is_a_class_of_the_users(type(part))
