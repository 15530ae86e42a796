"""Takes a call's arguments or its result apart into tensors and a layout, and puts them together again."""

from __future__ import annotations

import enum
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import is_
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

Layout = tuple[Any, ...]
"""All of a value but its tensors. Two values with equal layouts differ in nothing else."""

_TENSOR, _CONSTANT, _SEQUENCE, _OBJECT, _OPAQUE = range(5)
_CONSTANTS = frozenset(
    {type(None), bool, int, float, str, bytes, range, torch.dtype, torch.device, torch.Size}
)
_INDEX_TYPES = (torch.long, torch.int)
_MOST_ITEMS, _DEEPEST = 1_000, 8


class Unsupported(Exception):
    """A speed-up cannot take this call or this module. The message says why, to the user."""


class Flat(NamedTuple):
    layout: Layout
    tensors: list[Tensor]
    """Each comes once, however often the value holds it, unless it is of integers and among arguments."""
    opaque: Sequence[Any] = ()
    """The objects that could not be taken apart. A rebuilt value holds those very ones."""

    @property
    def size(self) -> int:
        """The number of values in its largest tensor."""
        return max([tensor.numel() for tensor in self.tensors], default=0)

    def rebuilt(self, tensors: Sequence[Tensor]) -> Any:
        """A new value like this one, with other tensors."""
        return rebuild(self.layout, tensors)


class _Opaque:
    """In a layout, it is equal to any other of its class."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Opaque)

    def __hash__(self) -> int:
        return 0


def flatten(value: Any) -> Flat:
    return _Flattener(repeats_integers=False).flat(value)


def flatten_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flat:
    """Scripts pass the same ids as `input_ids` and as `labels`, and these are padded differently."""
    return _Flattener(repeats_integers=True).flat((args, kwargs))


class _Flattener:
    def __init__(self, *, repeats_integers: bool) -> None:
        self._repeats_integers = repeats_integers
        self._tensors: list[Tensor] = []
        self._places: dict[int, int] = {}
        self._opaque: list[Any] = []

    def flat(self, value: Any) -> Flat:
        return Flat(self._layout(value, _DEEPEST), self._tensors, self._opaque)

    def _layout(self, value: Any, depth: int) -> Layout:
        kind: Any = type(value)
        if kind is Tensor or kind is torch.nn.Parameter:
            if value.layout is torch.strided and not value.is_nested:
                return _TENSOR, self._place_of(value)
        elif kind in _CONSTANTS or isinstance(value, enum.Enum):
            return _CONSTANT, kind, value
        elif depth and kind is dict:
            return _OBJECT, kind, self._members(value, depth), ()
        elif depth and (kind is list or (isinstance(value, tuple) and not getattr(value, "__dict__", None))):
            if len(value) <= _MOST_ITEMS:
                return _SEQUENCE, kind, tuple([self._layout(item, depth - 1) for item in value])
        elif depth and _can_be_rebuilt(kind):
            items = self._members(value, depth) if isinstance(value, dict) else ()
            return _OBJECT, kind, items, self._members(getattr(value, "__dict__", {}), depth)
        self._opaque.append(value)
        return _OPAQUE, kind, _Opaque(value)

    def _members(self, table: dict[Any, Any], depth: int) -> Layout:
        return tuple([(key, self._layout(item, depth - 1)) for key, item in table.items()])

    def _place_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._places or (self._repeats_integers and tensor.dtype in _INDEX_TYPES):
            self._places[id(tensor)] = len(self._tensors)
            self._tensors.append(tensor)
        return self._places[id(tensor)]


@functools.lru_cache(maxsize=256)
def _can_be_rebuilt(kind: type) -> bool:
    """Whether its items and its attributes are all that there is to it."""
    return all(
        base in (object, dict, OrderedDict)
        or (
            "__call__" not in vars(base)
            and ("__new__" not in vars(base) or isinstance(base.__new__, FunctionType))
            and base.__module__ != "builtins"
            and not vars(base).get("__slots__")
        )
        for base in kind.__mro__
    )


def rebuild(layout: Layout, tensors: Sequence[Tensor]) -> Any:
    form = layout[0]
    if form == _TENSOR:
        return tensors[layout[1]]
    kind = layout[1]
    if form == _CONSTANT:
        return layout[2]
    if form == _OPAQUE:
        return layout[2].value
    if form == _SEQUENCE:
        items = [rebuild(item, tensors) for item in layout[2]]
        return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
    if kind is dict:
        return {key: rebuild(item, tensors) for key, item in layout[2]}
    base: Any = next(base for base in (OrderedDict, dict, object) if issubclass(kind, base))
    value = base.__new__(kind)
    for key, item in layout[2]:
        base.__setitem__(value, key, rebuild(item, tensors))
    for name, member in layout[3]:
        vars(value)[name] = rebuild(member, tensors)
    return value


def changed(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A value with each tensor in it changed. It is itself if none was."""
    flat = flatten(value)
    tensors = list(map(change, flat.tensors))
    return value if all(map(is_, tensors, flat.tensors)) else flat.rebuilt(tensors)
