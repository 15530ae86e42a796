"""What a dataset and its collate_fn hold that copies of them would not keep up with."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from numbers import Number
from types import FunctionType, GeneratorType, MemberDescriptorType
from typing import Any

import torch

from gputui.speedups.data import fingerprints

KEEPS_STATE = "its dataset or collate_fn keeps state as it reads, such as a count"
_VALUES = (*fingerprints.PLAIN, Number)
_MOST_ITEMS_READ = 4_000_000


def why_not_copied(roots: list[Any]) -> str | None:
    """Weights can change with no sign, as they do through `.data`."""
    for part in fingerprints.parts(roots):
        has_weights = isinstance(part, torch.nn.Module) and next(part.parameters(), None) is not None
        if has_weights or (isinstance(part, torch.Tensor) and part.requires_grad):
            return "its dataset or collate_fn reaches a model's weights, which may change"
    return None


def snapshot(roots: list[Any]) -> list[object]:
    """By value, so it is the same after an object was replaced by its equal."""
    parts = fingerprints.parts(roots, _inside)
    found: list[object] = [part for part in parts if isinstance(part, _VALUES)]
    found += [repr(part) for part in parts if isinstance(part, itertools.count)]
    tables = sorted(filter(_items_in, parts), key=_items_in)
    for table, total in zip(tables, itertools.accumulate(map(_items_in, tables))):
        found.append(_items_in(table))
        if total > _MOST_ITEMS_READ:
            continue
        if fingerprints.is_an_array(table):
            found.append(fingerprints.of_every_item(table))
        else:
            items = table.values() if isinstance(table, dict) else table
            found.append([item for item in items if isinstance(item, fingerprints.PLAIN)])
    return found


def may_be_hidden(roots: list[Any]) -> bool:
    """A snapshot does not show how far an iterator has come."""
    return any(isinstance(part, Iterator) for part in fingerprints.parts(roots, _inside))


def _items_in(value: Any) -> int:
    if fingerprints.is_an_array(value):
        return int(value.numel() if isinstance(value, torch.Tensor) else value.size)
    return len(value) if isinstance(value, (list, dict, set, deque)) else 0


def _inside(value: Any) -> list[Any]:
    """A wider `fingerprints.inside`."""
    members = fingerprints.inside(value)
    if isinstance(value, FunctionType) and fingerprints.is_the_users(value):
        return [*members, vars(value), value.__defaults__, value.__kwdefaults__]
    if isinstance(value, GeneratorType) and value.gi_frame:
        return list(value.gi_frame.f_locals.values())
    if fingerprints.is_a_class_of_the_users(type(value)):
        slots = [name for name, slot in vars(type(value)).items() if isinstance(slot, MemberDescriptorType)]
        return [*members, *(getattr(value, name, None) for name in slots)]
    return members
