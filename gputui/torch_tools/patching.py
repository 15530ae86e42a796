"""Hooking other libraries' functions, in a way that can be undone and that torch.compile does not see."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch

from gputui import after_import
from gputui.torch_private.core import (
    count_dispatch_modes,
    outside_dispatch_modes,
    set_frame_compiler,
    skip_in_dynamo,
)

AnyFunction = Callable[..., Any]
Function = TypeVar("Function", bound=AnyFunction)
MakeWrapper = Callable[[AnyFunction], AnyFunction]
"""Is given a function, and returns the one that is to take its place."""

is_compiling = torch.compiler.is_compiling
is_traced = torch.compiler.is_dynamo_compiling
"""True only in code that Dynamo reads. `is_compiling` is also true while the compiler itself runs."""


def never_compiled(function: Function, *, with_callees: bool = False) -> Function:
    """Marks a function for torch.compile to skip. After a graph break it would pass for the user's code."""
    skip_in_dynamo(function.__code__, with_callees=with_callees)
    return function


class HookedCall(NamedTuple):
    """One call of a function that is listened to."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]
    result: Any = None

    @property
    def instance(self) -> Any:
        """The `self` of a method."""
        return self.arguments[0]

    def argument(self, position: int, name: str) -> Any:
        """Whether it was given by position or by name. None if it was left out."""
        return self.arguments[position] if position < len(self.arguments) else self.options.get(name)


Listener = Callable[[HookedCall], object]


class Patches:
    """The hooks of one part of gputui. They handle errors alike, and are taken off together."""

    def __init__(self, guard: AnyFunction) -> None:
        """`guard(function, *arguments)` calls that part's code, and keeps its errors from the script."""
        self.guard = guard
        self._undo: list[Callable[[], object]] = []

    @never_compiled
    def run(self, function: AnyFunction, *arguments: Any) -> Any:
        """Calls the part's own code from a hook, hidden from torch's tracers. Not while they trace."""
        if is_compiling():
            return None
        compiler = set_frame_compiler(None)
        try:
            if not count_dispatch_modes():
                return self.guard(function, *arguments)
            with outside_dispatch_modes():
                return self.guard(function, *arguments)
        finally:
            if compiler is not None:
                set_frame_compiler(compiler)

    def listen(
        self,
        owner: object,
        name: str,
        *,
        before: Listener | None = None,
        after: Listener | None = None,
        in_compiler: bool = False,
    ) -> None:
        """Tells of each call of a function. However many parts listen to it, it is wrapped once.

        `after` is not told of a call that raises. `in_compiler` is for a function of the compiler's own.
        """
        key = owner, name
        if key not in _listened_to:
            _listened_to[key] = _ListenedFunction(owner, name)
        function, listeners = (
            _listened_to[key],
            _Listeners(self.guard if in_compiler else self.run, before, after),
        )
        function.listeners += (listeners,)

        def forget() -> None:
            function.listeners = tuple(other for other in function.listeners if other is not listeners)
            if not function.listeners:
                _listened_to.pop(key).unwrap()

        self._undo.append(forget)

    def wrap(self, owner: object, name: str, make: MakeWrapper, also_in: object = None) -> None:
        """Replaces a function, where listening is too slow or not enough."""
        self._undo.append(wrap(owner, name, make, also_in))

    def when_imported(self, name: str, hook: Callable[[ModuleType], object]) -> None:
        callback = functools.partial(self.guard, hook)
        self._undo.append(functools.partial(after_import.cancel, name, callback))
        after_import.after_import(name, callback)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


class _Listeners(NamedTuple):
    run: AnyFunction
    before: Listener | None
    after: Listener | None


class _ListenedFunction:
    def __init__(self, owner: object, name: str) -> None:
        self.listeners: tuple[_Listeners, ...] = ()
        self.unwrap = wrap(owner, name, self._make_wrapper)

    def _make_wrapper(self, original: AnyFunction) -> AnyFunction:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if is_traced():
                return original(*arguments, **options)
            # Those that came later lie further out, as if each had wrapped the function by itself.
            for run, before, _ in reversed(self.listeners):
                if before:
                    run(_tell, before, arguments, options, None)
            result = original(*arguments, **options)
            for run, _, after in self.listeners:
                if after:
                    run(_tell, after, arguments, options, result)
            return result

        return wrapper


_listened_to: dict[tuple[object, str], _ListenedFunction] = {}


def _tell(listener: Listener, arguments: tuple[Any, ...], options: dict[str, Any], result: Any) -> None:
    listener(HookedCall(arguments, options, result))


def wrap(owner: object, name: str, make: MakeWrapper, also_in: object = None) -> Callable[[], None]:
    """Replaces a function, and returns one that undoes that. `also_in` is a module that has imported it."""
    original, owners = getattr(owner, name), [owner, also_in] if also_in else [owner]
    wrapper = functools.wraps(original)(never_compiled(make(original)))
    for holder in owners:
        setattr(holder, name, wrapper)

    def unwrap() -> None:
        for holder in owners:
            if getattr(holder, name) is wrapper:  # If a library has since wrapped it, that wrapper must stay.
                setattr(holder, name, original)

    return unwrap


@never_compiled
def call_uncompiled(function: Callable[[], object]) -> None:
    compiler = set_frame_compiler(None)
    try:
        function()
    finally:
        set_frame_compiler(compiler)
