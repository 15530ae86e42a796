"""Wrapping other libraries' functions, in a way that can be undone and that torch.compile does not see."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from gputui.probe import failure
from gputui.probe.startup.sitecustomize import AfterImport
from gputui.probe.steps.loop import Loop
from gputui.probe.watcher import guarded, watcher
from gputui.protocol.series import Phase

loop = Loop()
compiling = torch.compiler.is_compiling
_frames = torch._C._dynamo.eval_frame
# Looked up now: if one is missing, nothing has been installed yet.
_set_eval_frame = _frames.set_eval_frame
_dispatch_modes = torch._C._len_torch_dispatch_stack
CAN_SKIP_CALLEES = hasattr(_frames, "set_code_exec_strategy")
_undo: list[Callable[[], object]] = []


def never_compiled(function: Any, *, with_callees: bool = False) -> Any:
    """Marks a function for torch.compile to skip. After a graph break it would pass for the user's code."""
    if CAN_SKIP_CALLEES:
        actions = _frames._FrameAction
        callees = actions.SKIP if with_callees else actions.DEFAULT
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(actions.SKIP, callees))
    else:
        _frames.skip_code(function.__code__)  # type: ignore[attr-defined]
    return function


@never_compiled
def report(moment: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the probe's own code, hidden from torch's tracers. An error in it turns the probe off."""
    if compiling() or watcher.off:
        return None
    callback = _set_eval_frame(None) if loop.habits.compiles else None
    try:
        with watcher.lock:
            if not _dispatch_modes():
                return moment(*arguments)
            with torch._C._DisableTorchDispatch():
                return moment(*arguments)
    except Exception as error:
        watcher.turn_off(error)
        return None
    finally:
        if callback is not None:
            _set_eval_frame(callback)


@never_compiled
def attempt(moment: Callable[..., Any], *arguments: Any) -> Any:
    """`report`, for what no verdict rests on. An error in it gives only a notice."""
    return report(_optionally, moment, *arguments)


def _optionally(moment: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return moment(*arguments)
    except Exception as error:
        if failure.is_from_a_signal_handler(error):
            raise
        words = (
            f"Some of the script's own metrics or its progress could not be read: {failure.one_line(error)}."
        )
        watcher.outbox.complain(words)
        return None


def optional(hook: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
    """Marks an integration that the probe can do without."""
    return functools.partial(_optionally, hook)


@never_compiled
def call_uncompiled(function: Callable[[], None]) -> None:
    callback = _set_eval_frame(None)
    try:
        function()
    finally:
        _set_eval_frame(callback)


def wrap_for_good(owner: Any, name: str, make: Callable[[Any], Any]) -> Any:
    """Replaces a function by what `make` makes of it, and returns that. It stays if the probe turns off."""
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(never_compiled(make(original)))
    setattr(owner, name, wrapper)
    return wrapper


def wrap(owner: Any, name: str, make: Callable[[Any], Any], also_in: Any = None) -> None:
    """The same, until `undo_all`. `also_in` is a module that has imported the function."""
    original = getattr(owner, name)
    wrapper = wrap_for_good(owner, name, make)
    owners = [owner, also_in] if also_in else [owner]
    if also_in:
        setattr(also_in, name, wrapper)

    def unwrap() -> None:
        # If a library has since wrapped the wrapper, its own wrapper must stay.
        for one in owners:
            if getattr(one, name) is wrapper:
                setattr(one, name, original)

    _undo.append(unwrap)


def call_after(owner: Any, name: str, moment: Callable[[Any], None], *, needed: bool = True) -> None:
    """Reports an object each time that its method of this name has returned."""

    def make(original: Any) -> Any:
        def method(self: Any, *arguments: Any, **options: Any) -> Any:
            result = original(self, *arguments, **options)
            (report if needed else attempt)(moment, self)
            return result

        return method

    wrap(owner, name, make)


def timed(phase: Phase, original: Any) -> Any:
    """A function that gives the time of each of its calls to a phase."""

    @never_compiled
    def call(*arguments: Any, **options: Any) -> Any:
        stretch = report(loop.pauses.begin)
        try:
            return original(*arguments, **options)
        finally:
            report(loop.pauses.end, stretch, phase)

    return call


def time_as(phase: Phase, owner: Any, *names: str) -> None:
    for name in names:
        wrap(owner, name, functools.partial(timed, phase))


def when_imported(callbacks: dict[str, Callable[[ModuleType], None]]) -> None:
    """Calls each function with its module: now if that has been imported, and else once it is."""
    waiting: dict[str, Callable[[ModuleType], object]] = {}
    for name, callback in callbacks.items():
        if name in sys.modules:
            callback(sys.modules[name])
        else:
            waiting[name] = guarded(callback)
    finder = AfterImport(waiting)
    sys.meta_path.insert(0, finder)
    _undo.append(finder.remove)


def undo_later(undo: Callable[[], object]) -> None:
    _undo.append(undo)


def undo_all() -> None:
    while _undo:
        _undo.pop()()
