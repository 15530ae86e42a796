"""Finding a script's models: the outermost modules that it calls as it starts to train."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from gputui.torch_private.core import NO_PASS, running_pass_id, set_frame_compiler
from gputui.torch_tools.patching import call_uncompiled, never_compiled
from gputui.torch_tools.process import in_data_worker

_SHARDS = ("FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine")
_MOST_STEPS, _MOST_CALLS = 10, 1_000
"""Unless it is told to rest sooner, the looking ends after so many steps, or calls of the models."""


class ModelFinder:
    """While it looks, it stands in for `Module.__call__`. It steps aside for as long as a model runs."""

    def __init__(
        self,
        found: Callable[[Module], None],
        refused: Callable[[str], None],
        steps_made: Callable[[], int],
    ) -> None:
        """`found` gets each model before its first call. `refused` gets a reason."""
        self._found, self._refused, self._steps_made = found, refused, steps_made
        self._original: Any = Module.__call__
        self._seen: weakref.WeakValueDictionary[tuple[int, str], Module] = weakref.WeakValueDictionary()
        self._passed_through: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self.has_met_a_static_graph = False
        self._calls_left = self._last_step = 0
        self._running = threading.local()

        def __call__(module: Module, /, *arguments: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_a_model(module):
                return self._original(module, *arguments, **options)
            self._running.model = True
            self._update()
            try:
                if _key(module) not in self._seen:
                    is_in_compiled_code = _is_in_compiled_code()
                    call_uncompiled(lambda: self._add(module, is_in_compiled_code))
                return self._original(module, *arguments, **options)
            finally:
                self._running.model = False
                self._calls_left -= 1
                self._update()

        self._stand_in = never_compiled(__call__)
        methods = (ModelFinder._is_a_model, ModelFinder.is_out_of_time, ModelFinder.rest, ModelFinder._update)
        for method in (*methods, _key, _is_in_compiled_code):
            never_compiled(method, with_callees=method is not _is_in_compiled_code)

    def look(self) -> None:
        self._calls_left, self._last_step = _MOST_CALLS, self._steps_made() + _MOST_STEPS
        self._update()

    def rest(self) -> None:
        self._calls_left = 0
        self._update()

    def is_out_of_time(self) -> bool:
        return self._calls_left <= 0 or self._steps_made() >= self._last_step

    def _update(self) -> None:
        is_looking = self._calls_left > 0 and not getattr(self._running, "model", False)
        # torch.export and torch.fx put functions of their own there for a while.
        if Module.__call__ in (self._original, self._stand_in):
            Module.__call__ = self._stand_in if is_looking else self._original  # type: ignore[method-assign]

    def _is_a_model(self, module: Module) -> bool:
        # torch.compile keeps the `__call__` that it finds, so this is asked even after the looking.
        if self._calls_left <= 0 or getattr(self._running, "model", False):
            return False
        # A worker makes no steps. It would look for ever, and slow each transform that is a module.
        if self.is_out_of_time() or in_data_worker():
            self.rest()
            return False
        # In a backward pass, a checkpoint calls the parts of a model by themselves.
        if id(module) in self._passed_through or running_pass_id() != NO_PASS:
            return False
        if _only_passes_calls_on(module):
            self._passed_through[id(module)] = module
            self.has_met_a_static_graph |= bool(vars(module).get("static_graph"))
            return False
        weight = next(Module.parameters(module), None)
        return weight is not None and not weight.is_meta

    def _add(self, model: Module, is_in_compiled_code: bool) -> None:
        self._seen[_key(model)] = model
        if reason := _why_out_of_reach(model, is_in_compiled_code):
            self._refused(reason)
        else:
            self._found(model)


def _key(model: Module) -> tuple[int, str]:
    """A script may try its model on the CPU, and then move it."""
    return id(model), next(Module.parameters(model)).device.type


def _is_in_compiled_code() -> bool:
    """Whether the call comes from a function that the script has compiled, after a graph break."""
    callback = set_frame_compiler(None)
    set_frame_compiler(callback)
    return callback is not None


def _only_passes_calls_on(module: Module) -> bool:
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if "DataParallel" in kinds:
        return len(vars(module)["device_ids"]) < 2
    # Under DDP, Lightning puts `training_step` in the place of `forward` for each call.
    return "DistributedDataParallel" in kinds or ("LightningModule" in kinds and "forward" in vars(module))


def _why_out_of_reach(model: Module, is_in_compiled_code: bool) -> str | None:
    if is_in_compiled_code:
        return "the model runs inside a function that the script has compiled"
    if isinstance(model, torch.nn.DataParallel):
        return "DataParallel copies the model at each step; DistributedDataParallel does not"
    if any(kind.__name__ in _SHARDS for part in model.modules() for kind in type(part).__mro__):
        return "the model is sharded, and its library has its own settings for that"
    return None
