"""Finds all that a call of a module can read besides its arguments.

It starts from the module, and from the globals of the functions that the call has run. From an object it goes
on to the attributes whose names that code has. So it leaves out a step counter that the model never reads.
"""

from __future__ import annotations

import dis
import functools
import logging
import operator
import os
import random
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gputui.protocol import frames
from gputui.speedups.check.footprint import TORCH_FOLDER, Footprint, is_plain
from gputui.speedups.check.random_state import Reseeding, has_cudnns_dropout
from gputui.speedups.check.slots import CELL, PLAIN, Attributes, ClassMembers, ContextValue, Slots
from gputui.torch_private import speedups as private

_MOST_SLOTS, _MOST_ITEMS = 300_000, 50_000
_MOST_ARRAY_BYTES, _MOST_HOST_VALUES = 256_000, 4_096
_READS_ANY_NAME = frozenset({"getattr", "vars", "__dict__", "asdict", "astuple"})
_TABLES = (*private.MEMBER_TABLES, *private.FORWARD_HOOK_TABLES, *private.BACKWARD_HOOK_TABLES)
_NOT_BY_NAME = frozenset({*_TABLES, *private.HOOK_OPTION_TABLES})
_OUR_PACKAGES = ("gputui.speedups", "gputui.probe", "gputui.torch_tools")
_NOT_FOLLOWED = tuple(f"{package}." for package in (*_OUR_PACKAGES, *private.COMPILER_PACKAGES, "triton"))
_CACHED_FUNCTION = type(functools.cache(len))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Reach:
    def __init__(self, roots: list[Any], footprint: Footprint) -> None:
        self.slots = Slots()
        self.tensors: list[Tensor] = []
        self.arrays: list[Any] = []
        self.others: list[Tensor] = []
        self.sets: list[set[Any]] = []
        self.caches: list[Any] = []
        self.is_complete = True
        self.generators: list[Any] = []
        self.modules: list[Module] = []
        self.outside_effect: str | None = None
        self._footprint = footprint
        self._unseen: list[Any] = [*footprint.hidden_state.values(), *private.GLOBAL_FORWARD_HOOKS]
        self._unseen += *private.GLOBAL_BACKWARD_HOOKS, os.environ
        self.names = {"forward", "training", "__call__"}
        self._takes_any_name = False
        for code, variables in list(footprint.codes.values()):
            self._add_code(code, variables)
        self._unseen += reversed(roots)
        seen = set()
        while self._unseen:
            value = self._unseen.pop()
            if type(value) not in PLAIN and id(value) not in seen:
                seen.add(id(value))
                self._visit(value)
            if len(self.slots) > _MOST_SLOTS:
                self.is_complete = False
                return

    def _add_code(self, code: CodeType, variables: dict[str, Any]) -> None:
        if frames.is_probes(code.co_filename) or not _is_followed(variables.get("__name__")):
            return
        names, global_names = _names_in(code)
        self.names |= names
        if frames.is_users(code.co_filename) and not names.isdisjoint(_READS_ANY_NAME):
            self._takes_any_name = True
        if "globals" in global_names:
            global_names = names
        used = {name: variables[name] for name in global_names if name in variables}
        if not _is_fixed(code.co_filename):
            self._watch(variables, used.items())

    def _watch(self, container: Any, items: Iterable[tuple[Any, Any]]) -> None:
        for key, value in items:
            self.slots.add(container, key, value)
            self._unseen.append(value)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._visit_tensor(value)
        elif kind is dict and "__builtins__" in value:
            return  # A file's globals, of which its code uses only those that it names.
        elif issubclass(kind, (dict, list, deque, set, tuple, frozenset)):
            self._visit_container(value)
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind is MethodType:
            self._unseen += value.__func__, value.__self__
        elif kind is ContextVar:
            self._watch(ContextValue(value), [(None, value.get(None))])
        elif kind is BuiltinMethodType and _is_a_generator(type(value.__self__)):
            self._unseen.append(value.__self__)
        elif kind is functools.partial:
            self._unseen += value.func, value.args, value.keywords
        elif kind is operator.attrgetter:  # No code has the names that it reads.
            self.is_complete = False
        elif kind is _CACHED_FUNCTION:
            self._visit_cache(value)
        elif kind in (staticmethod, classmethod, property):
            self._unseen.append(value.fget if kind is property else value.__func__)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, ModuleType):
            self._visit_python_module(vars(value))
        elif kind.__module__ == "numpy" and kind.__name__ == "ndarray":
            self._visit_array(value, is_small=value.nbytes <= _MOST_ARRAY_BYTES)
        elif _is_a_generator(kind):
            self.generators.append(value)
        elif issubclass(kind, Iterator) and not hasattr(value, "write"):
            self.outside_effect = "it takes values from an iterator"
        elif issubclass(kind, Module) or (
            _is_followed(kind.__module__) and not issubclass(kind, logging.Logger)
        ):
            self._visit_object(value)

    def _visit_container(self, container: Any) -> None:
        kind = type(container)
        if kind.__module__ not in ("builtins", "collections") and _is_followed(kind.__module__):
            self._visit_object(container)  # A subclass has attributes and code of its own.
        if issubclass(kind, (tuple, frozenset)):
            self._unseen += container
            return
        self.slots.add_size(container)
        if len(container) > _MOST_ITEMS:
            self.is_complete = False
        elif issubclass(kind, set):
            self.sets.append(container)
        elif issubclass(kind, dict):
            self._watch(container, list(dict.items(container)))
        else:
            self._watch(container, list(enumerate(container)))

    def _visit_python_module(self, members: dict[str, Any]) -> None:
        """Any but torch's and Python's own may hold the script's settings."""
        file, is_a_package = members.get("__file__"), "__path__" in members
        is_built_in = not (file or is_a_package) and members.get("__spec__") is not None
        if is_built_in or (file and _is_fixed(file)) or not _is_followed(members.get("__name__")):
            return
        named = [item for item in members.items() if item[0] in self.names and not item[0].startswith("__")]
        self._watch(members, named)

    def _visit_cache(self, cached: Any) -> None:
        """Once the script has cleared one of its own, the function runs again, and may give another value."""
        function = cached.__wrapped__
        self._unseen.append(function)
        if type(function) is FunctionType and frames.is_users(function.__code__.co_filename):
            self.caches.append(cached)

    def _visit_tensor(self, tensor: Tensor) -> None:
        self._watch(vars(tensor), [item for item in vars(tensor).items() if item[0] in self.names])
        if is_plain(tensor) and tensor.device == self._footprint.device:
            self.tensors.append(tensor)
        elif is_plain(tensor) and tensor.is_cpu and not tensor.requires_grad:
            self._visit_array(tensor, is_small=tensor.numel() <= _MOST_HOST_VALUES)
        else:
            self.others.append(tensor)

    def _visit_array(self, array: Any, *, is_small: bool) -> None:
        self.is_complete &= is_small
        if is_small:
            self.arrays.append(array)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        if id(code) not in self._footprint.codes:
            return
        self._unseen += function.__defaults__, function.__kwdefaults__
        for cell in map(Attributes, function.__closure__ or ()):
            try:
                content = cell[CELL]
            except KeyError:
                continue
            if not (_is_fixed(code.co_filename) or frames.is_probes(code.co_filename)):
                self._watch(cell, [(CELL, content)])
            elif isinstance(content, (FunctionType, MethodType, Module)):  # It is a decorator's.
                self._unseen.append(content)

    def _visit_class(self, kind: type) -> None:
        self._unseen += kind.__bases__
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        members = [(name, member) for name, member in vars(kind).items() if name in self.names]
        if kind.__module__ != "__main__" and (file is None or _is_fixed(file)):
            self._unseen += [member for name, member in members if name == "forward"]
            return
        for name, member in members:
            is_a_method = hasattr(type(member), "__get__")
            self._watch(vars(kind) if is_a_method else ClassMembers(kind), [(name, member)])

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        self._unseen.append(kind)
        has_members = kind.__dictoffset__ or issubclass(kind, threading.local)
        members = vars(value) if has_members else {}
        takes_all = self._takes_any_name and not kind.__module__.startswith("torch.")
        named = [item for item in members.items() if takes_all or item[0] in self.names]
        if issubclass(kind, Module):
            self.modules.append(value)
            # An empty table is watched by its size alone, which is quicker.
            self._unseen += [members[name] for name in _TABLES]
            named = [item for item in named if item[0] not in _NOT_BY_NAME]
            named += [(name, members[name]) for name in private.FORWARD_HOOK_TABLES if members[name]]
            if any(map(members.get, private.BACKWARD_HOOK_TABLES)) or any(private.GLOBAL_BACKWARD_HOOKS):
                self.outside_effect = "it has backward hooks"
            can_be_put_back = self._footprint.hidden_state and self._footprint.reseedings == Reseeding.count
            if has_cudnns_dropout(value, self._footprint.device) and not can_be_put_back:
                self.outside_effect = "the state of cuDNN's dropout cannot be followed"
        if has_members:
            self.slots.add_size(members)
            self._watch(members, named)
        if hasattr(kind, "__slots__"):
            fixed = [name for name in self.names if type(getattr(kind, name, None)) is MemberDescriptorType]
            held = [(name, getattr(value, name)) for name in fixed if hasattr(value, name)]
            self._watch(Attributes(value), [item for item in held if not item[0].startswith("__")])


def _is_followed(module_name: str | None) -> bool:
    return not f"{module_name}.".startswith(_NOT_FOLLOWED)


def _is_a_generator(kind: type) -> bool:
    return issubclass(kind, (random.Random, torch.Generator)) or kind.__module__.startswith("numpy.random")


def _is_fixed(file: str) -> bool:
    """Whether it is torch's or Python's, whose own variables no script changes as it trains."""
    return file.startswith((TORCH_FOLDER, "<frozen")) or (
        file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    )


@functools.lru_cache(maxsize=4_096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """All that may be the name of an attribute in it, and those of the globals that it uses."""
    names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    global_names = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)[0]
            global_names |= _names_in(constant)[1]
        elif isinstance(constant, (tuple, frozenset)):
            names |= {item for item in constant if isinstance(item, str)}
    return frozenset(names), frozenset(global_names)
