"""Puts a function in the place of one module's calls. Its weights, hooks and `forward` stay as they are."""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from gputui.torch_private import speedups as private
from gputui.torch_private.core import COMPILED_CALL
from gputui.torch_tools.patching import AnyFunction


def is_optimized_module(module: Module) -> bool:
    """Whether it is what torch.compile has returned to the script."""
    return type(module).__name__ == "OptimizedModule"


class StandIn:
    """A subclass has `__call__`. In a copy or a pickle it is None, or the copy would run the original."""

    def __init__(self, module: Module) -> None:
        self.module = module
        # `Module.compile` sets that attribute too.
        self._slot = "forward" if is_optimized_module(module) else COMPILED_CALL
        self.replaced = vars(module).get(self._slot)
        self.plain: AnyFunction = self.replaced or getattr(module, private.EAGER_CALL)
        vars(module)[self._slot] = self

    @classmethod
    def of(cls, module: Module) -> Any:
        found = (vars(module).get(slot) for slot in ("forward", COMPILED_CALL))
        return next((stand_in for stand_in in found if isinstance(stand_in, cls)), None)

    def remove(self) -> None:
        members = vars(self.module)
        if members.get(self._slot) is self:
            del members[self._slot]
            if self.replaced is not None:
                members[self._slot] = self.replaced

    def __reduce__(self) -> Any:
        return type(None), ()
