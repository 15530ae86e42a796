"""Noticing where a forward pass starts, so that what comes before it is not counted as part of it.

torch's own hook for all modules will not do: torch.export and torch.compile act differently while it is set.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

_FREE_TOOL_IDS = (3, 4)


class ForwardWatch:
    """Once armed, it reports the next call of any module with gradients on, and disarms itself."""

    def __init__(self, on_forward: Callable[[], None]) -> None:
        self._on_forward = on_forward
        self._trap = _Monitor(self._sprung) if hasattr(sys, "monitoring") else _Attribute(self._sprung)
        self._armed = False
        self._retired = False

    def arm(self) -> None:
        if not (self._armed or self._retired):
            self._armed = self._trap.set()

    def disarm(self) -> None:
        if self._armed:
            self._armed = False
            self._trap.clear()

    def retire(self) -> None:
        """Disarms it for good, before Dynamo could trace it."""
        self._retired = True
        self.disarm()

    def _sprung(self) -> None:
        if torch.is_grad_enabled():
            self.disarm()
            self._on_forward()


class _Monitor:
    """From Python 3.12 on, the interpreter itself can report that a function has been entered."""

    def __init__(self, sprung: Callable[[], None]) -> None:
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
            monitoring.register_callback(self._tool, monitoring.events.PY_START, lambda *_: self._sprung())
        monitoring.set_local_events(self._tool, self._code, monitoring.events.PY_START)
        return True

    def clear(self) -> None:
        self._monitoring.set_local_events(self._tool, self._code, 0)


class _Attribute:
    """Before that, it stands in for an attribute that every call of a module reads. Both give None."""

    def __init__(self, sprung: Callable[[], None]) -> None:
        self._sprung = sprung

    def __get__(self, module: Module | None, owner: type | None = None) -> None:
        if module is not None:
            self._sprung()

    def set(self) -> bool:
        if vars(Module).get("_compiled_call_impl", self) is not None:
            return False
        Module._compiled_call_impl = self  # type: ignore[assignment]
        return True

    def clear(self) -> None:
        Module._compiled_call_impl = None
