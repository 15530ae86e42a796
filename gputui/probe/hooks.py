"""Where the probe attaches to torch. No wrapper changes the value of an argument or a result, or an error."""

from __future__ import annotations

import os
import sys
import time
import weakref
from threading import get_ident
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from gputui.probe import memory, output, patches
from gputui.probe.integrations.table import BY_MODULE
from gputui.probe.patches import call_after, compiling, loop, never_compiled, report, wrap
from gputui.probe.profiling.ownership import TorchProfiler
from gputui.probe.sender import profile_options
from gputui.probe.steps.reading import Capture
from gputui.probe.steps.shortcut import Shortcut
from gputui.probe.watcher import guarded, watcher
from gputui.protocol.requests import WHOLE_RUN_KINDS

_running_pass = torch._C._current_graph_task_id
_NO_PASS = -1
_is_traced = torch.compiler.is_dynamo_compiling
_wrapped_scalers: weakref.WeakSet[type] = weakref.WeakSet()


def install() -> None:
    attach()
    watcher.before_settling, watcher.after_settling = loop.before_settling, loop.after_settling
    watcher.before_starting = _watch_output  # The script may have opened the streams anew.
    watcher.watch_children()
    os.register_at_fork(after_in_child=loop.after_fork)
    memory.report_shortages(watcher.send_at_once)
    if profile_options().get("kind") in WHOLE_RUN_KINDS:
        from gputui.probe.profiling import whole_run

        whole_run.start(watcher.send_at_once)
    watcher.ready_at = time.perf_counter()


def attach() -> None:
    """Adds all the hooks or, if this torch lacks something that one needs, raises and leaves none."""
    try:
        _add_hooks()
    except BaseException:
        detach()
        raise


def detach() -> None:
    """Leaves torch as it was."""
    loop.calls.forget_all()
    loop.figures.counter.stop_listening()
    patches.undo_all()


def _add_hooks() -> None:
    # `backward` and `autograd.grad` both end in this function, whatever name a script has for them.
    for module in (torch.autograd, torch.autograd.graph):
        wrap(module, "_engine_run_backward", _run_backward)
    wrap(torch.autograd, "_make_grads", _make_gradients)
    call_after(torch.optim.Optimizer, "__init__", loop.optimizer_made)
    wrap(DataLoader, "__iter__", _start_loader)
    wrap(_BaseDataLoaderIter, "__next__", _next_batch)
    wrap(torch.nn.Module, "train", _set_mode)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        wrap(torch.nn.utils.clip_grad, name, _clip, also_in=torch.nn.utils)
    call_after(torch.amp.GradScaler, "__init__", lambda scaler: _wrap_scalers(type(scaler)))
    patches.undo_later(_wrapped_scalers.clear)
    _wrap_scalers(torch.amp.GradScaler)
    wrap(torch.cuda.CUDAGraph, "capture_begin", _capture_begin)
    wrap(torch.cuda.CUDAGraph, "capture_end", _capture_end)
    wrap(torch.cuda.CUDAGraph, "replay", _replay)
    profilers = torch.autograd.profiler
    for profiler, entry in ((profilers.profile, "_prepare_trace"), (profilers.emit_nvtx, "__enter__")):
        wrap(profiler, entry, _profiler_starts)
        wrap(profiler, "__exit__", _profiler_ends)
    patches.undo_later(register_optimizer_step_pre_hook(never_compiled(_before_update)).remove)
    patches.undo_later(register_optimizer_step_post_hook(never_compiled(_after_update)).remove)
    for method in (Shortcut.first_gradient, Shortcut.backward, Shortcut.after_update):
        never_compiled(method, with_callees=True)
    _watch_output()
    patches.when_imported(BY_MODULE)


def _watch_output() -> None:
    never_compiled(output.note, with_callees=True)
    output.watch(wrap, _is_traced, never_compiled(_after_printing, with_callees=True))


def _after_printing(text: str) -> None:
    if loop.pauses.evaluation and loop.pauses.is_a_result(text):
        patches.attempt(loop.pauses.result_is_printed)


def _make_gradients(original: Any) -> Any:
    def make_gradients(outputs: Any, given: Any, *arguments: Any, **options: Any) -> Any:
        if _is_traced() or not given:
            return original(outputs, given, *arguments, **options)
        if given[0] is not None:
            loop.losses.given_gradient = id(given[0])
        # Not for `autograd.grad`, which may hand that very tensor to the script.
        elif watcher.gpu and (shortcut := watcher.shortcut) and sys._getframe(1).f_code.co_name == "backward":
            one = shortcut.first_gradient(outputs)
            if one is not None:
                return (one,)
        return original(outputs, given, *arguments, **options)

    return make_gradients


def _run_backward(original: Any) -> Any:
    def run_backward(*arguments: Any, **options: Any) -> Any:
        # Activation checkpointing runs backward passes inside the real one.
        if _running_pass() != _NO_PASS:
            if loop.figures.counter.reading:
                report(loop.figures.counter.nested_pass, arguments, options)
            return original(*arguments, **options)
        shortcut, wants_after = watcher.shortcut, False
        if not (shortcut and options.get("accumulate_grad") and shortcut.backward(*arguments[:2])):
            wants_after = report(loop.before_backward, arguments, options)
            if compiling() and torch._C._are_functorch_transforms_active():
                guarded(loop.pass_compiled)()
        try:
            result = original(*arguments, **options)
        except BaseException:
            report(loop.backward_failed)
            raise
        if wants_after:
            report(loop.after_backward)
        if watcher.broken:
            # Here and not at the error, which may come while torch is going through its optimizer hooks.
            patches.call_uncompiled(detach)
        return result

    return run_backward


def _before_update(optimizer: Any, arguments: Any, options: Any) -> None:
    if _is_traced():
        return
    shortcut = watcher.shortcut
    if shortcut and not shortcut.passes.update_depth and shortcut.thread == get_ident():
        shortcut.passes.update_depth = 1
    else:
        report(loop.before_update, optimizer)


def _after_update(optimizer: Any, arguments: Any, options: Any) -> None:
    if _is_traced():
        return
    shortcut = watcher.shortcut
    if not (shortcut and shortcut.after_update(optimizer)):
        report(loop.after_update, optimizer)


def _start_loader(original: Any) -> Any:
    def __iter__(self: Any) -> Any:
        report(loop.between.loader_starts)
        iterator = original(self)
        report(loop.between.loader_started)
        return iterator

    return __iter__


def _next_batch(original: Any) -> Any:
    def __next__(self: Any) -> Any:
        if not watcher.shortcut:
            report(loop.between.before_fetch)
        try:
            batch = original(self)
        except StopIteration:
            report(loop.between.loader_ended, self)
            raise
        report(loop.after_fetch, self, batch)
        return batch

    return __next__


def _set_mode(original: Any) -> Any:
    switching: set[int] = set()  # The threads that are inside the call, which goes on to every part.

    def train(self: Any, mode: bool = True) -> Any:
        if _is_traced():
            return original(self, mode)
        if mode and loop.pauses.evaluation:
            report(loop.pauses.switched_to_train)
        if mode or not self.training or get_ident() in switching:
            return original(self, mode)
        switching.add(get_ident())
        try:
            return original(self, mode)
        finally:
            switching.discard(get_ident())
            report(loop.switched_to_eval, self)

    return train


def _clip(original: Any) -> Any:
    def clip(*arguments: Any, **options: Any) -> Any:
        if not _is_traced() and loop.inspector.is_close:
            limit = arguments[1] if len(arguments) > 1 else options.get("max_norm", options.get("clip_value"))
            report(loop.gradients_clipped, limit)
        return original(*arguments, **options)

    return clip


def _wrap_scalers(scaler_class: type) -> None:
    """Wraps a GradScaler's class and its parents. FSDP's has a `scale` of its own."""
    for one in scaler_class.__mro__:
        if issubclass(one, torch.amp.GradScaler) and one not in _wrapped_scalers:
            for name, make in (("scale", _scale), ("step", _scaler_step)):
                if name in vars(one):
                    wrap(one, name, make)
            _wrapped_scalers.add(one)


def _scale(original: Any) -> Any:
    def scale(self: Any, outputs: Any, *arguments: Any, **options: Any) -> Any:
        scaled = original(self, outputs, *arguments, **options)
        if scaled is not outputs:
            report(loop.losses.scaled, outputs, scaled, self)
        return scaled

    return scale


def _scaler_step(original: Any) -> Any:
    def step(self: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        if not _is_traced() and loop.inspector.clipping.is_suspect:
            report(loop.inspector.clipping.scaler_stepped)
        result = original(self, optimizer, *arguments, **options)
        shortcut = watcher.shortcut
        if not shortcut or shortcut.passes.count:  # Otherwise the update has run, and has ended the step.
            report(loop.after_scaler_step, optimizer)
        return result

    return step


def _capture_begin(original: Any) -> Any:
    def capture_begin(self: Any, *arguments: Any, **options: Any) -> Any:
        result = original(self, *arguments, **options)
        loop.capture = self._gputui = Capture()
        watcher.capturing, watcher.shortcut = True, None
        return result

    return capture_begin


def _capture_end(original: Any) -> Any:
    def capture_end(self: Any, *arguments: Any, **options: Any) -> Any:
        loop.capture, watcher.capturing = None, False
        return original(self, *arguments, **options)

    return capture_end


def _replay(original: Any) -> Any:
    def replay(self: Any) -> Any:
        result = original(self)
        capture = getattr(self, "_gputui", None)
        # A graphed module replays its part inside the script's own backward pass.
        if capture and (capture.passes or capture.optimizer) and _running_pass() == _NO_PASS:
            report(loop.after_replay, capture)
        return result

    return replay


def _profiler_starts(original: Any) -> Any:
    def start(self: Any, *arguments: Any, **options: Any) -> Any:
        if self.enabled:
            report(_give_way_to_the_scripts_profiler)
        return original(self, *arguments, **options)

    return start


def _give_way_to_the_scripts_profiler() -> None:
    loop.figures.counter.give_way()
    if not TorchProfiler.ours_is_starting:
        TorchProfiler.held_by_script = True
        if watcher.tracker and watcher.tracker.clock.profile_session:
            watcher.tracker.clock.profile_session.give_way()


def _profiler_ends(original: Any) -> Any:
    def end(self: Any, *arguments: Any, **options: Any) -> Any:
        if self.enabled:
            TorchProfiler.held_by_script = False
        return original(self, *arguments, **options)

    return end
