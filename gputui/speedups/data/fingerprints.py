"""A cheap fingerprint of some objects and all that they reach, to tell whether a script has changed them."""

from __future__ import annotations

import dis
import functools
import itertools
import logging
import sys
import zlib
from collections import deque
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from gputui.protocol.frames import is_users
from gputui.speedups.data import batches
from gputui.torch_private.core import version_of

MOST_ITEMS = 50
"""Of a long list or a large array, so many evenly spread items stand for all."""
_MOST_PARTS = 2_000
_MEMOIZED: Any = type(functools.cache(len))
PLAIN = (int, float, str, bytes, type(None))


def amount_held(roots: list[Any]) -> int:
    """A number that grows as a cache fills."""
    amount = 0
    for part in parts(roots):
        if isinstance(part, list):
            amount += len(part) - sum(item is None for item in part)
        elif isinstance(part, (dict, set)):
            amount += len(part)
        elif isinstance(part, _MEMOIZED):
            amount += part.cache_info().currsize
    return amount


def parts(roots: list[Any], narrower: Callable[[Any], list[Any]] | None = None) -> list[Any]:
    """The objects, and what they hold or their code names, from the nearest outwards.

    `narrower` gives what is inside a part, in place of `inside`.
    """
    found, seen = list(roots), set()
    for part in found:
        if len(found) > _MOST_PARTS:
            break
        if not isinstance(part, PLAIN) and id(part) not in seen:
            seen.add(id(part))
            found += (narrower or inside)(part)
    return found


def is_a_class_of_the_users(kind: type) -> bool:
    return is_users(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<built in>")


def inside(value: Any) -> list[Any]:
    if is_an_array(value) or isinstance(value, logging.Logger):
        return []
    if isinstance(value, ModuleType):  # It may be the script's settings.
        members = vars(value) if is_users(vars(value).get("__file__") or "<built in>") else {}
        return [member for name, member in members.items() if not name.startswith("__")]
    if isinstance(value, (list, tuple)):
        return list(value[:: len(value) // MOST_ITEMS + 1])
    if isinstance(value, deque):
        return [value[0], value[-1]] if value else []
    if isinstance(value, dict):
        return list(itertools.islice(value.values(), MOST_ITEMS))
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        # A dataset may be made from a global `labels`, which the training loop then uses for each batch.
        return _named_by(value) if is_the_users(value) and value.__name__ != "__init__" else []
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__] if is_a_class_of_the_users(value) else []
    return [type(value), *getattr(value, "__dict__", {}).values()]


def is_the_users(function: FunctionType) -> bool:
    return is_users(function.__code__.co_filename)


def _named_by(function: FunctionType) -> list[Any]:
    """The global and the enclosing variables that it reads."""
    values = [function.__globals__.get(name) for name in global_names(function.__code__)]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # It has no value yet.
            continue
    return values


@functools.lru_cache(maxsize=256)
def global_names(code: CodeType) -> list[str]:
    return [
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname == "LOAD_GLOBAL"
    ]


def is_an_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray"


def of_every_item(table: Any) -> int:
    """For an array, or a container."""
    if isinstance(table, torch.Tensor):
        is_plain = type(table) is torch.Tensor and table.is_cpu and batches.is_dense(table)
        return zlib.crc32(batches.bytes_of(table)) if is_plain else 0
    if is_an_array(table):
        return zlib.crc32(table.tobytes())
    return hash(tuple(map(id, table.values() if isinstance(table, dict) else table)))


def summary(value: Any) -> object:
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, (list, tuple, dict, set, deque)):
        return id(value), len(value)
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else version_of(value)
    if is_an_array(value) and value.size:
        return id(value), zlib.crc32(value.flat[:: value.size // MOST_ITEMS + 1].tobytes())
    return id(value)
