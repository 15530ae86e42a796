"""Where the probe attaches to torch. No wrapper changes the value of an argument or a result, or an error.

Each hook tries the fast path first, if that is on. Otherwise it calls the loop through `Patches.run`. Those
that run in every step ask whether they are being traced only in a script that compiles, as a call is dear.
"""

from __future__ import annotations

import sys
import weakref
from threading import get_ident
from typing import Any

import torch
from torch.amp import GradScaler
from torch.cuda import CUDAGraph
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from gputui.probe.core.fast_path import FastPath
from gputui.probe.core.loop import Loop
from gputui.torch_private import core as private
from gputui.torch_private.core import NO_PASS, LoaderIterator, running_pass_id
from gputui.torch_tools.own_work import own_work
from gputui.torch_tools.patching import (
    AnyFunction,
    HookedCall,
    Patches,
    call_uncompiled,
    is_compiling,
    is_traced,
    never_compiled,
)

_CAPTURE = "_gputui"
"""The attribute under which a CUDA graph holds its Capture."""


class Hooks:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._patches = Patches(loop.recording.guard)
        self._wrapped_scalers: weakref.WeakSet[type] = weakref.WeakSet()
        for_passes = (FastPath.first_gradient, FastPath.backward, FastPath.has_open_passes)
        for method in (*for_passes, FastPath.before_update, FastPath.after_update):
            never_compiled(method, with_callees=True)

    def attach(self) -> None:
        """Adds all the hooks or, if this torch lacks something that one needs, raises and leaves none."""
        try:
            self._add()
        except BaseException:
            self.detach()
            raise

    def detach(self) -> None:
        self._patches.undo()
        self._wrapped_scalers.clear()

    def _add(self) -> None:
        loop, patches = self._loop, self._patches
        for module in (torch.autograd, torch.autograd.graph):
            patches.wrap(module, private.RUN_BACKWARD, self._run_backward)
        patches.wrap(torch.autograd, private.MAKE_GRADIENTS, self._make_gradients)
        patches.listen(Optimizer, "__init__", after=lambda call: loop.optimizer_made(call.instance))
        self._hook_updates()
        patches.listen(
            DataLoader,
            "__iter__",
            before=lambda call: loop.loader_starts(),
            after=lambda call: loop.loader_started(call.instance, call.result),
        )
        patches.wrap(LoaderIterator, "__next__", self._next_batch)
        patches.wrap(Module, "train", self._set_mode)
        patches.listen(GradScaler, "__init__", after=lambda call: self._wrap_scalers(type(call.instance)))
        self._wrap_scalers(GradScaler)
        patches.listen(CUDAGraph, "capture_begin", after=self._capture_began, in_compiler=True)
        patches.listen(CUDAGraph, "capture_end", before=self._capture_ends, in_compiler=True)
        patches.wrap(CUDAGraph, "replay", self._replay)

    # Backward passes

    def _make_gradients(self, original: AnyFunction) -> AnyFunction:
        recording, losses, fast_path = self._loop.recording, self._loop.losses, self._loop.fast_path
        script = self._loop.script

        def make_gradients(outputs: Any, given: Any, *arguments: Any, **options: Any) -> Any:
            if (script.compiles and is_traced()) or not given:
                return original(outputs, given, *arguments, **options)
            if given[0] is not None:
                losses.given_gradient = id(given[0])
            # Not for `autograd.grad`, which may hand that very tensor to the script.
            elif recording.gpu and fast_path.is_on and sys._getframe(1).f_code.co_name == "backward":
                gradient = fast_path.first_gradient(outputs)
                if gradient is not None:
                    return (gradient,)
            return original(outputs, given, *arguments, **options)

        return make_gradients

    def _run_backward(self, original: AnyFunction) -> AnyFunction:
        loop, run = self._loop, self._patches.run
        recording, passes, observers, fast_path = loop.recording, loop.passes, loop.observers, loop.fast_path

        def run_backward(*arguments: Any, **options: Any) -> Any:
            if own_work.thread is not None and own_work.is_under_way():  # A speed-up is checking itself.
                return original(*arguments, **options)
            if running_pass_id() != NO_PASS:  # Activation checkpointing runs passes inside the real one.
                if not fast_path.is_on:
                    run(passes.nested_starts, arguments, options)
                return original(*arguments, **options)
            if observers.wants_every_backward:
                run(observers.announce.backward_called)
            wants_end = False
            if not (
                fast_path.is_on and options.get("accumulate_grad") and fast_path.backward(*arguments[:2])
            ):
                wants_end = run(passes.starts, arguments, options)
                # Before torch 2.13, only its tracing context shows that the compiler is at work.
                if private.is_in_torch_func() and (is_compiling() or private.tracing_context()):
                    recording.guard(passes.compiled)
            try:
                result = original(*arguments, **options)
            except BaseException:
                run(passes.failed)
                raise
            if wants_end:
                run(passes.ended)
            if recording.broken:
                # Here and not at the error, which may come while torch is going through its optimizer hooks.
                call_uncompiled(self.detach)
                call_uncompiled(loop.shut_down)
            return result

        return run_backward

    # Updates

    def _hook_updates(self) -> None:
        updates, fast_path, run = self._loop.updates, self._loop.fast_path, self._patches.run
        script = self._loop.script

        @never_compiled
        def before_update(optimizer: Optimizer, arguments: object, options: object) -> None:
            if script.compiles and is_traced():
                return
            if not (fast_path.is_on and fast_path.before_update(optimizer)):
                run(updates.starts, optimizer)

        @never_compiled
        def after_update(optimizer: Optimizer, arguments: object, options: object) -> None:
            if script.compiles and is_traced():
                return
            if not (fast_path.is_on and fast_path.after_update(optimizer)):
                run(updates.ended, optimizer)

        self._patches.on_undo(register_optimizer_step_pre_hook(before_update).remove)
        self._patches.on_undo(register_optimizer_step_post_hook(after_update).remove)

    def _wrap_scalers(self, scaler_class: type) -> None:
        """Wraps a GradScaler's class and its parents. FSDP's has a `scale` of its own."""
        for owner in scaler_class.__mro__:
            if issubclass(owner, GradScaler) and owner not in self._wrapped_scalers:
                for name, make in (("scale", self._scale), ("step", self._scaler_step)):
                    if name in vars(owner):
                        self._patches.wrap(owner, name, make)
                self._wrapped_scalers.add(owner)

    def _scale(self, original: AnyFunction) -> AnyFunction:
        losses, run = self._loop.losses, self._patches.run

        def scale(self: GradScaler, outputs: object, *arguments: Any, **options: Any) -> Any:
            scaled = original(self, outputs, *arguments, **options)
            if scaled is not outputs:
                run(losses.scaled, outputs, scaled, self)
            return scaled

        return scale

    def _scaler_step(self, original: AnyFunction) -> AnyFunction:
        loop, fast_path, run = self._loop, self._loop.fast_path, self._patches.run

        def step(self: GradScaler, optimizer: Optimizer, *arguments: Any, **options: Any) -> Any:
            if is_traced():
                return original(self, optimizer, *arguments, **options)
            if loop.script.early_steps.are_on:
                run(loop.observers.announce.early_scaler_steps)
            result = original(self, optimizer, *arguments, **options)
            if not fast_path.is_on or fast_path.has_open_passes():  # Otherwise the update has run.
                run(loop.updates.scaler_stepped, optimizer)
            return result

        return step

    # Between steps

    def _next_batch(self, original: AnyFunction) -> AnyFunction:
        loop, fast_path, run = self._loop, self._loop.fast_path, self._patches.run

        def __next__(self: LoaderIterator) -> object:
            if not fast_path.is_on:
                run(loop.fetch_starts)
            try:
                batch = original(self)
            except StopIteration:
                run(loop.loader_ended, self)
                raise
            run(loop.fetched, self, batch)
            return batch

        return __next__

    def _set_mode(self, original: AnyFunction) -> AnyFunction:
        loop, pauses, run = self._loop, self._loop.pauses, self._patches.run
        switching: set[int] = set()  # The threads that are inside the call, which goes on to every part.

        def train(self: Module, mode: bool = True) -> object:
            if is_traced():
                return original(self, mode)
            if mode and pauses.evaluation:
                run(pauses.switched_to_train)
            if mode or not self.training or get_ident() in switching:
                return original(self, mode)
            switching.add(get_ident())
            try:
                return original(self, mode)
            finally:
                switching.discard(get_ident())
                run(loop.switched_to_eval, self)

        return train

    # CUDA graphs

    def _capture_began(self, call: HookedCall) -> None:
        if not own_work.is_under_way():
            setattr(call.instance, _CAPTURE, self._loop.capture_starts())

    def _capture_ends(self, call: HookedCall) -> None:
        self._loop.recording.capture = None

    def _replay(self, original: AnyFunction) -> AnyFunction:
        passes, run = self._loop.passes, self._patches.run

        def replay(self: CUDAGraph) -> object:
            result = original(self)
            capture = getattr(self, _CAPTURE, None)
            # A graphed module replays its part inside the script's own backward pass.
            if capture and (capture.passes or capture.optimizer) and running_pass_id() == NO_PASS:
                run(passes.replayed, capture)
            return result

        return replay
