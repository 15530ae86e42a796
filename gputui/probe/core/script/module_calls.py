"""Noticing calls of modules, such as the one that starts a forward pass.

torch's own hook for all modules will not do: torch.export and torch.compile act differently while it is set.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.nn import Module

from gputui.torch_private.core import COMPILED_CALL, MODULE_CALL
from gputui.torch_tools.own_work import own_work

_FREE_TOOL_IDS = (3, 4)
_TOOL_NAME = "gputui"

Listener = Callable[[Module, FrameType], None]
"""Is given the module, and the frame of torch's own function that runs the call."""
OnError = Callable[[Exception], None]


class ModuleCalls:
    """Tells its listeners of each call of a module. While it has none, it costs nothing."""

    def __init__(self) -> None:
        self._trap = _Monitor(self._called) if hasattr(sys, "monitoring") else _Attribute(self._called)
        self._listeners: dict[Listener, OnError] = {}
        """It is replaced and never changed, as another thread may be going through it."""
        self._retired = False
        own_work.wrapped_call = self._wrapped_call

    def listen(self, listener: Listener, on_error: OnError) -> bool:
        """Says whether the calls can be seen."""
        if self._retired or not (self._listeners or self._trap.set()):
            return False
        self._listeners = {**self._listeners, listener: on_error}
        return True

    def forget(self, listener: Listener) -> None:
        if listener in self._listeners:
            self._listeners = {
                other: on_error for other, on_error in self._listeners.items() if other != listener
            }
            if not self._listeners:
                self._trap.clear()

    def forget_all(self) -> None:
        for listener in self._listeners:
            self.forget(listener)

    def retire(self) -> None:
        """Stops for good, before Dynamo could trace it."""
        self._retired = True
        self.forget_all()

    def _wrapped_call(self, module: Module, frame: FrameType, is_a_replay: bool) -> None:
        """A speed-up's wrapper hides the attribute, and a replay never enters the monitored function."""
        if self._listeners and (is_a_replay or isinstance(self._trap, _Attribute)):
            self._called(module, frame)

    def _called(self, module: Module, frame: FrameType) -> None:
        if own_work.is_under_way():
            return
        for listener, on_error in self._listeners.items():
            try:
                listener(module, frame)
            except Exception as error:
                on_error(error)


class _Monitor:
    """From Python 3.12 on, the interpreter itself can report that a function has been entered."""

    def __init__(self, on_call: Listener) -> None:
        self._on_call = on_call
        self._monitoring: Any = vars(sys)["monitoring"]

    def set(self) -> bool:
        monitoring = self._monitoring
        usable = (tool for tool in _FREE_TOOL_IDS if monitoring.get_tool(tool) in (None, _TOOL_NAME))
        if (tool := next(usable, None)) is None:
            return False
        if monitoring.get_tool(tool) is None:  # It is kept, so that two threads may both clear.
            monitoring.use_tool_id(tool, _TOOL_NAME)
        monitoring.register_callback(tool, monitoring.events.PY_START, self._entered)
        monitoring.set_local_events(tool, MODULE_CALL, monitoring.events.PY_START)
        self._tool = tool
        return True

    def clear(self) -> None:
        self._monitoring.set_local_events(self._tool, MODULE_CALL, 0)

    def _entered(self, *_: object) -> None:
        frame = sys._getframe(1)
        self._on_call(frame.f_locals["self"], frame)


class _Attribute:
    """Before that, it stands in for an attribute that every call of a module reads. Both give None."""

    def __init__(self, on_call: Listener) -> None:
        self._on_call = on_call

    def __get__(self, module: Module | None, owner: type | None = None) -> None:
        if module is not None:
            self._on_call(module, sys._getframe(1))

    def set(self) -> bool:
        if vars(Module).get(COMPILED_CALL, self) is not None:
            return False
        setattr(Module, COMPILED_CALL, self)
        return True

    def clear(self) -> None:
        setattr(Module, COMPILED_CALL, None)
