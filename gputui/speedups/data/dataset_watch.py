"""Noticing that a script has changed its dataset, cheaply enough to look before every batch.

It tells apart two kinds of change. One is to what the samples are made from: the methods and attributes that
the code for reading names. The other is to anything else that the dataset reaches, such as the insides of a
library's transform, which may matter, or a step counter in the script's settings, which does not.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from gputui.speedups.data import fingerprints
from gputui.speedups.data.glance import Glance

_READERS = frozenset(
    {"__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__call__", "forward"}
)
_CONTAINERS = (list, tuple, dict, deque)
_LOOKED_AT_ALWAYS, _LOOKED_AT_IN_TURN = 64, 8
"""So many of the nearest parts before each batch, and so many of the others."""
_LOOKS_WHILE_VOLATILE = 20
_MOST_BYTES_OF_TABLES = 32_000_000
_ITSELF = -1


class Change(NamedTuple):
    reaches_the_samples: bool
    may_be_late: bool
    """Whether it was in a part that is not looked at before each batch."""


class _Part:
    """An object, and what it held when the watch began."""

    def __init__(self, value: Any, inside: Callable[[Any], list[Any]], *, reaches_the_samples: bool) -> None:
        self.value, self.reaches_the_samples, self._inside = value, reaches_the_samples, inside
        self.members, self._summary = inside(value), fingerprints.summary(value)

    def changes(self) -> list[int]:
        """The positions of the members that have changed since it was last asked, or _ITSELF."""
        summary_before, self._summary = self._summary, fingerprints.summary(self.value)
        before, self.members = self.members, self._inside(self.value)
        if self._summary != summary_before:
            return [_ITSELF]
        if len(before) != len(self.members):
            return [_ITSELF] if _values(before) != _values(self.members) else []
        if all(map(operator.is_, before, self.members)):
            return []
        pairs = enumerate(zip(before, self.members))
        return [index for index, (old, new) in pairs if old is not new and _values([old]) != _values([new])]


class VolatileMembers:
    """The members that change all the time, such as a step counter. Each is a part's id and a position."""

    def __init__(self) -> None:
        self.members: set[tuple[int, int]] = set()
        self.looks = 0
        self._changed_at: dict[tuple[int, int], int] = {}

    @property
    def parts(self) -> set[int]:
        return {part for part, _ in self.members}

    def note(self, member: tuple[int, int]) -> None:
        if member in self._changed_at and self.looks - self._changed_at[member] <= _LOOKS_WHILE_VOLATILE:
            self.members.add(member)
        self._changed_at[member] = self.looks


class DatasetWatch:
    def __init__(self, roots: list[Any], volatile: VolatileMembers) -> None:
        """What is `volatile` is ignored, unless the samples are made from it."""
        narrow = _what_samples_are_made_from(roots)
        parts = [_Part(value, narrow, reaches_the_samples=True) for value in _distinct(roots, narrow)]
        covered = {id(part.value): len(part.members) for part in parts}
        for value in _distinct(roots, fingerprints.inside):
            part = _Part(value, fingerprints.inside, reaches_the_samples=False)
            if (id(value), _ITSELF) not in volatile.members and covered.get(id(value)) != len(part.members):
                parts.append(part)
        rows = _rows_in(parts)
        parts = sorted(filter(_can_change, parts), key=lambda part: id(part.value) in rows)
        self._restless, self._nearest = volatile, parts[:_LOOKED_AT_ALWAYS]
        self._glance = Glance([part.value for part in self._nearest])
        self._beyond_a_glance = [part for part in self._nearest if id(part.value) not in self._glance.covered]
        self._parts, self._others = parts, itertools.cycle(parts[_LOOKED_AT_ALWAYS:])
        self._tables = [(part, fingerprints.of_every_item(part.value)) for part in _tables_among(parts)]

    def change(self) -> Change | None:
        """Since it was last asked, as far as a quick look shows."""
        nearest = self._nearest if self._glance.shows_a_change() else self._beyond_a_glance
        return self._change_in(nearest, itertools.islice(self._others, _LOOKED_AT_IN_TURN))

    def any_change(self) -> Change | None:
        """Takes longer, and also sees a change to a single label."""
        found = self._change_in(self._nearest, self._parts[_LOOKED_AT_ALWAYS:])
        for part, fingerprint in () if found else self._tables:
            is_ignored = not part.reaches_the_samples and id(part.value) in self._restless.parts
            if not is_ignored and fingerprints.of_every_item(part.value) != fingerprint:
                return Change(part.reaches_the_samples, may_be_late=True)
        return found

    def _change_in(self, nearest: list[_Part], others: Iterable[_Part]) -> Change | None:
        volatile, found = self._restless, None
        volatile.looks += 1
        for index, part in enumerate(itertools.chain(nearest, others)):
            for position in part.changes():
                member, may_be_late = (id(part.value), position), index >= len(nearest)
                # A transform whose setting keeps changing follows a schedule.
                if part.reaches_the_samples or (member in volatile.members and _is_a_transform(part.value)):
                    return Change(reaches_the_samples=True, may_be_late=may_be_late)
                if member not in volatile.members:
                    volatile.note(member)
                    found = Change(reaches_the_samples=False, may_be_late=may_be_late)
        return found


def _tables_among(parts: list[_Part]) -> list[_Part]:
    """The arrays and long lists, from the smallest on, for as long as it is cheap to read all of them."""
    tables = sorted((part for part in parts if _is_large(part.value)), key=_bytes_to_read)
    totals = itertools.accumulate(map(_bytes_to_read, tables))
    return [table for table, total in zip(tables, totals) if total <= _MOST_BYTES_OF_TABLES]


def _bytes_to_read(part: _Part) -> int:
    """An item of a list takes as long as 32 bytes of an array."""
    value = part.value
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    return int(value.nbytes) if fingerprints.is_an_array(value) else 32 * len(value)


def _is_a_transform(value: Any) -> bool:
    return callable(value) and not isinstance(value, (type, FunctionType))


def _what_samples_are_made_from(roots: list[Any]) -> Callable[[Any], list[Any]]:
    """A narrower `fingerprints.inside`."""
    names = _READERS
    while True:
        inside = functools.partial(_inside, names)
        parts = fingerprints.parts(roots, inside)
        functions = [
            part for part in parts if isinstance(part, FunctionType) and fingerprints.is_the_users(part)
        ]
        found = names.union(*(_names_in(function.__code__) for function in functions))
        if found == names:
            return inside
        names = found


def _distinct(roots: list[Any], inside: Callable[[Any], list[Any]]) -> list[Any]:
    return list({id(part): part for part in fingerprints.parts(roots, inside)}.values())


def _rows_in(parts: list[_Part]) -> set[int]:
    """The ids of what the long lists hold. A script seldom changes one of those, so they come last."""
    rows = [
        row
        for part in parts
        if isinstance(part.value, _CONTAINERS) and _is_large(part.value)
        for row in part.members
    ]
    within = fingerprints.parts(
        rows, lambda part: fingerprints.inside(part) if isinstance(part, _CONTAINERS) else []
    )
    return set(map(id, within))


def _can_change(part: _Part) -> bool:
    if isinstance(part.value, (list, dict, set, deque)) or fingerprints.is_an_array(part.value):
        return True
    return bool(part.members) and not isinstance(part.value, (tuple, *fingerprints.PLAIN))


def _values(members: list[Any]) -> list[object]:
    """Without open files and without None, since a dataset may open its file only when it is first read."""
    return [
        fingerprints.summary(member)
        for member in members
        if member is not None and not hasattr(type(member), "close")
    ]


def _inside(names: frozenset[str], value: Any) -> list[Any]:
    if isinstance(value, dict) and hasattr(type(value), "__getattr__") and not names.isdisjoint(value):
        return [member for name, member in dict.items(value) if name in names]  # Settings, as in EasyDict.
    if isinstance(value, (argparse.Namespace, SimpleNamespace)):
        return [member for name, member in vars(value).items() if name in names]
    if isinstance(value, (*_CONTAINERS, FunctionType)):
        return fingerprints.inside(value)
    if isinstance(value, type):
        if not fingerprints.is_a_class_of_the_users(value):
            return []
        return [*(member for name, member in vars(value).items() if name in names), *value.__bases__]
    if isinstance(value, property):
        return [value.fget]
    if not (isinstance(value, Dataset) or fingerprints.is_a_class_of_the_users(type(value))):
        return []
    members = getattr(value, "__dict__", {})
    # A write to a large array can be missed, but not the position that a buffer keeps beside it.
    takes_all = isinstance(value, Dataset) or any(map(_is_large, members.values()))
    return [type(value), *(member for name, member in members.items() if takes_all or name in names)]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    keys = {constant for constant in code.co_consts if isinstance(constant, str)}
    return keys.union(code.co_names, *inner)


def _is_large(value: Any) -> bool:
    return fingerprints.is_an_array(value) or (
        isinstance(value, _CONTAINERS) and len(value) > fingerprints.MOST_ITEMS
    )
