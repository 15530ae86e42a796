"""Wraps a model's training calls. The speed-ups for models each add to the wrapper.

The model's weights, hooks and `forward` stay as they are. So do its copies, its checkpoints and its calls in
an evaluation, which a short trial may never have seen.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from gputui.torch_private import speedups as private
from gputui.torch_private.core import COMPILED_CALL
from gputui.torch_tools.patching import never_compiled

Change = Callable[[torch.Tensor], torch.Tensor]


class ForwardWrapper:
    def __init__(self, model: torch.nn.Module, arguments: list[object]) -> None:
        """`arguments` are the values that the model was given in the call in which it was found."""
        for slot in ("forward", COMPILED_CALL):  # It has been found before, on another device.
            if isinstance(earlier := vars(model).get(slot), _WrappedCall):
                setattr(model, slot, earlier.replaced)
        self.model, self.arguments = model, arguments
        self.weights: list[torch.Tensor] = list(model.parameters())
        self.device_type: str = self.weights[0].device.type
        self.is_optimized_module = type(model).__name__ == "OptimizedModule"
        """Whether it is what torch.compile has returned to the script."""
        self.script_compiles = self.is_optimized_module or vars(model).get(COMPILED_CALL) is not None
        self.is_compiled_here = False
        # `Module.compile` sets that attribute too.
        self._slot = "forward" if self.is_optimized_module else COMPILED_CALL
        self._source = self._slot if self.script_compiles else private.EAGER_CALL
        self.plain = getattr(model, self._source)
        self.trains_in_eval_mode = not model.training
        self.fast: Callable[..., Any] = self.plain
        self.input_changes: list[Change] = []
        self.output_changes: list[Change] = []

    def uncompiled(self) -> tuple[Any, str]:
        """What to give to torch.compile, and how that is written."""
        if self.is_optimized_module:
            return getattr(self.model, private.ORIGINAL_MODULE), f"model.{private.ORIGINAL_MODULE}"
        call = getattr(self.model, private.EAGER_CALL)
        if type(self.model).forward.__module__.startswith("torch."):  # Dynamo skips a call that starts there.
            written = f"lambda *args, **kwargs: model.{private.EAGER_CALL}(*args, **kwargs)"
            return (lambda *args, **kwargs: call(*args, **kwargs)), written
        return call, f"model.{private.EAGER_CALL}"

    def install(self) -> None:
        """Sends the model's training calls this way from now on."""
        self.arguments, self.weights = [], []
        setattr(self.model, self._slot, _WrappedCall(self, vars(self.model).get(self._slot)))


class _WrappedCall:
    """What a model's calls go to. In a copy or a pickle it is None, or the copy would run the original."""

    def __init__(self, wrapper: ForwardWrapper, replaced: Any) -> None:
        self._wrapper, self.replaced = wrapper, replaced

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        wrapper = self._wrapper
        if not torch.is_grad_enabled() or torch.compiler.is_compiling() or private.is_jit_tracing():
            return wrapper.plain(*args, **kwargs)  # An evaluation, or an export.
        if wrapper.model.training:
            wrapper.trains_in_eval_mode = False
        elif not wrapper.trains_in_eval_mode:
            return wrapper.plain(*args, **kwargs)
        # Not inside a container, which the model may write to.
        for change in wrapper.input_changes:
            args = tuple(change(value) if torch.is_tensor(value) else value for value in args)
            kwargs = {
                name: change(value) if torch.is_tensor(value) else value for name, value in kwargs.items()
            }
        output = wrapper.fast(*args, **kwargs)
        for change in wrapper.output_changes:
            output = changed(output, change)
        return output

    def __reduce__(self) -> Any:
        return type(None), ()


def changed(value: Any, change: Change) -> Any:
    """A value with each tensor in it changed. It is itself if none was, whatever its containers are."""
    if isinstance(value, torch.Tensor):
        return change(value)
    any_changed = False

    def change_and_note(leaf: Any) -> Any:
        nonlocal any_changed
        result: Any
        if dataclasses.is_dataclass(leaf) and hasattr(leaf, "__dict__") and not isinstance(leaf, type):
            members = changed(vars(leaf), change)
            result = leaf if members is vars(leaf) else copy.copy(leaf)
            vars(result).update(members)
        else:
            result = change(leaf) if isinstance(leaf, torch.Tensor) else leaf
        any_changed = any_changed or result is not leaf
        return result

    result = private.tree_map(change_and_note, value)
    return result if any_changed else value
