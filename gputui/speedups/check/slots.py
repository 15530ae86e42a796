"""Remembers what some places in dicts and lists hold, and tells quickly whether they still do."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import chain
from operator import getitem, is_
from typing import Any

from torch import Tensor

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
CELL = "cell_contents"
"""The attribute of a closure's variable."""
_ABSENT = object()


class Attributes:
    """Lets an object's attributes be read and set as items. It is for cells and `__slots__`."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self.owner, name)
        except (AttributeError, ValueError):
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self.owner, name)


class ClassMembers(Attributes):
    """Reads what a class itself holds. Its metaclass may give another value, as `type` does for `__doc__`."""

    def __getitem__(self, name: str) -> Any:
        return vars(self.owner)[name]


class StoredItems:
    """Reads what a subclass of dict or list really holds. Its own lookup may make a new object each time."""

    def __init__(self, container: Any) -> None:
        self.container = container

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self.container, dict):
            return dict.get(self.container, key, _ABSENT)
        return list.__getitem__(self.container, key)

    def __setitem__(self, key: Any, value: object) -> None:
        self.container[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.container[key]


class ContextValue:
    """Lets a ContextVar be read as an item."""

    def __init__(self, variable: ContextVar[Any]) -> None:
        self._variable = variable

    def __getitem__(self, key: None) -> Any:
        return self._variable.get(None)

    def __setitem__(self, key: None, value: object) -> None:
        self._variable.set(value)


class Slots:
    """A large model has tens of thousands, which are looked at before each call. So no loop is Python's."""

    def __init__(self) -> None:
        self._containers: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._tables: list[Any] = []
        """What the first containers read their items from. The rest are attributes, of these owners."""
        self._owners: list[Any] = []
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        self._sizes: list[int] = []

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, container: Any, key: Any, value: Any) -> None:
        if _has_its_own_lookup(type(container)):
            container = StoredItems(container)
        if type(container) is Attributes:
            place = len(self._keys)
            self._owners.append(container.owner)
        else:
            place = len(self._tables)
            self._tables.append(vars(container.owner) if type(container) is ClassMembers else container)
        self._containers.insert(place, container)
        self._keys.insert(place, key)
        self._values.insert(place, value)

    def add_size(self, container: Any) -> None:
        if size := len(container):
            self._filled.append(container)
            self._sizes.append(size)
        else:
            self._empty.append(container)

    def are_unchanged(self) -> bool:
        if any(self._empty) or list(map(len, self._filled)) != self._sizes:
            return False
        items = map(getitem, self._tables, self._keys)
        attributes = map(getattr, self._owners, self._keys[len(self._tables) :])
        with suppress(LookupError, AttributeError, ValueError):
            if all(map(is_, chain(items, attributes), self._values)):
                return True
        # A schedule may set a number anew to what it was.
        for place, value in self._changes():
            if not _is_the_same(value, self._values[place]):
                return False
            self._values[place] = value
        return True

    def held_ids(self) -> set[int]:
        return set(map(id, self._values))

    def name_of_a_change(self) -> str | None:
        """That of an attribute or a variable which has changed, if there is one."""
        keys = (self._keys[place] for place in self._places_that_differ())
        return next((key for key in keys if isinstance(key, str) and key != CELL), None)

    def restore(self) -> None:
        """Takes out what has been added, and puts back what has been replaced."""
        for container in filter(None, self._empty):
            container.clear()
        for container, size in zip(self._filled, self._sizes):
            while len(container) > size and not isinstance(container, set):
                container.popitem() if isinstance(container, dict) else container.pop()
        for place in self._places_that_differ():
            container, key = self._containers[place], self._keys[place]
            if type(container) is StoredItems:
                container = container.container
            if isinstance(container, list) and key == len(container):
                container.append(self._values[place])
            else:
                container[key] = self._values[place]

    @contextmanager
    def replaced(self, stand_ins: Mapping[int, Tensor], *, as_remembered: bool = False) -> Iterator[None]:
        """Puts a stand-in wherever the tensor with that id is. All else may be as it was remembered, too."""
        new = {place: self._values[place] for place in self._places_that_differ()} if as_remembered else {}
        for place, value in enumerate(self._values):
            if id(value) in stand_ins:
                new[place] = stand_ins[id(value)]
            elif type(value) is weakref.ref and id(value()) in stand_ins:  # As an LSTM has to its weights.
                new[place] = weakref.ref(stand_ins[id(value())])
        undo = []
        try:
            for place, value in new.items():
                container, key = self._containers[place], self._keys[place]
                undo.append((place, _held(container, key), self._values[place]))
                container[key] = self._values[place] = value
            yield
        finally:
            for place, held, remembered in reversed(undo):
                if held is _ABSENT:
                    del self._containers[place][self._keys[place]]
                else:
                    self._containers[place][self._keys[place]] = held
                self._values[place] = remembered

    def _places_that_differ(self) -> Iterator[int]:
        return (place for place, value in self._changes() if not _is_the_same(value, self._values[place]))

    def _changes(self) -> Iterator[tuple[int, Any]]:
        """The places that hold another object, which may be an equal one."""
        for place, (container, key, remembered) in enumerate(zip(self._containers, self._keys, self._values)):
            if (value := _held(container, key)) is not remembered:
                yield place, value


def _held(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except LookupError:
        return _ABSENT


def _has_its_own_lookup(kind: type[Any]) -> bool:
    overrides = any(
        issubclass(kind, base) and kind.__getitem__ is not base.__getitem__ for base in (dict, list)
    )
    return overrides or hasattr(kind, "__missing__")


def _is_the_same(value: Any, other: Any) -> bool:
    if type(value) is not type(other):
        return False
    if isinstance(value, tuple):
        return len(value) == len(other) and all(a is b or _is_the_same(a, b) for a, b in zip(value, other))
    return (type(value) in PLAIN or isinstance(value, float)) and bool(value == other)
