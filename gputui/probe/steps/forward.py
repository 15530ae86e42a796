"""Noticing calls of modules, such as the one that starts a forward pass.

torch's own hook for all modules will not do: torch.export and torch.compile act differently while it is set.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

_FREE_TOOL_IDS = (3, 4)


Listener = Callable[[Module], None]


class ModuleCalls:
    """Tells its listeners of each call of a module. While it has none, it costs nothing."""

    def __init__(self) -> None:
        self._trap = _Monitor(self._sprung) if hasattr(sys, "monitoring") else _Attribute(self._sprung)
        self._listeners: tuple[Listener, ...] = ()
        self._retired = False

    def listen(self, listener: Listener) -> bool:
        """Says whether the calls can be seen."""
        if self._retired or not (self._listeners or self._trap.set()):
            return False
        if listener not in self._listeners:
            self._listeners += (listener,)
        return True

    def forget(self, listener: Listener) -> None:
        if listener in self._listeners:
            self._listeners = tuple(one for one in self._listeners if one != listener)
            if not self._listeners:
                self._trap.clear()

    def forget_all(self) -> None:
        for listener in self._listeners:
            self.forget(listener)

    def retire(self) -> None:
        """Stops for good, before Dynamo could trace it."""
        self._retired = True
        self.forget_all()

    def _sprung(self, module: Module) -> None:
        for listener in self._listeners:
            listener(module)


class ForwardWatch:
    """Once armed, it reports the next call of any module with gradients on, and disarms itself."""

    def __init__(self, calls: ModuleCalls, on_forward: Callable[[], None]) -> None:
        self._calls, self._on_forward = calls, on_forward

    def arm(self) -> None:
        self._calls.listen(self._called)

    def disarm(self) -> None:
        self._calls.forget(self._called)

    def _called(self, module: Module) -> None:
        if torch.is_grad_enabled():
            self.disarm()
            self._on_forward()


class _Monitor:
    """From Python 3.12 on, the interpreter itself can report that a function has been entered."""

    def __init__(self, sprung: Listener) -> None:
        self._sprung = sprung
        self._monitoring: Any = vars(sys)["monitoring"]
        self._code = Module._call_impl.__code__
        self._tool: int | None = None

    def set(self) -> bool:
        monitoring = self._monitoring
        if self._tool is None:
            self._tool = next((one for one in _FREE_TOOL_IDS if monitoring.get_tool(one) is None), None)
            if self._tool is None:
                return False
            monitoring.use_tool_id(self._tool, "gputui")
            monitoring.register_callback(self._tool, monitoring.events.PY_START, self._entered)
        monitoring.set_local_events(self._tool, self._code, monitoring.events.PY_START)
        return True

    def clear(self) -> None:
        self._monitoring.set_local_events(self._tool, self._code, 0)

    def _entered(self, *_: Any) -> None:
        self._sprung(sys._getframe(1).f_locals["self"])


class _Attribute:
    """Before that, it stands in for an attribute that every call of a module reads. Both give None."""

    def __init__(self, sprung: Listener) -> None:
        self._sprung = sprung

    def __get__(self, module: Module | None, owner: type | None = None) -> None:
        if module is not None:
            self._sprung(module)

    def set(self) -> bool:
        if vars(Module).get("_compiled_call_impl", self) is not None:
            return False
        Module._compiled_call_impl = self  # type: ignore[assignment]
        return True

    def clear(self) -> None:
        Module._compiled_call_impl = None
