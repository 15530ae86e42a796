"""Tells in microseconds that some objects still hold the very same objects, as they nearly always do."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable
from types import FunctionType, GetSetDescriptorType, MethodType
from typing import Any

import torch

from gputui.speedups.data import fingerprints
from gputui.torch_private.core import version_of

_Members = Callable[[], Iterable[Any]]
_contents = operator.attrgetter("cell_contents")


class Glance:
    def __init__(self, values: list[Any]) -> None:
        self._tensors = [
            value for value in values if type(value) is torch.Tensor and not value.is_inference()
        ]
        readers = {id(value): found for value in values if (found := _readers_of(value))}
        self.covered = {*readers, *map(id, self._tensors)}
        """The ids of the values that it can speak for."""
        self._readers = [reader for found in readers.values() for reader in found]
        self._members: list[Any] = []
        self._versions: list[int] = []

    def shows_a_change(self) -> bool:
        """Since it was last asked. The first time, it always does."""
        try:
            members = list(itertools.chain.from_iterable([reader() for reader in self._readers]))
        except ValueError:  # An enclosing variable has no value.
            return True
        versions = list(map(version_of, self._tensors))
        is_same = len(members) == len(self._members) and all(map(operator.is_, members, self._members))
        is_same = is_same and versions == self._versions
        self._members, self._versions = members, versions
        return not is_same


def _readers_of(value: Any) -> list[_Members]:
    """Functions of Python's own that together give at least what `fingerprints.inside` does."""
    if type(value) in (list, dict) and len(value) <= fingerprints.MOST_ITEMS:
        return [value.values if type(value) is dict else value.__iter__]
    if type(value) in (tuple, property, MethodType, GetSetDescriptorType):
        return [tuple]  # What these hold cannot be replaced.
    if isinstance(value, FunctionType):
        names = fingerprints.global_names(value.__code__)
        return [
            functools.partial(map, value.__globals__.get, names),
            functools.partial(map, _contents, value.__closure__ or ()),
        ]
    is_special = isinstance(value, (list, tuple, dict, set, deque, MethodType, functools.partial))
    if is_special or fingerprints.is_an_array(value) or not hasattr(value, "__dict__"):
        return []
    return [vars(value).values]
