"""Where the probe attaches to torch. Every wrapper passes arguments, results and errors through untouched."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gputui.probe.profiling.ownership import TorchProfiler
from gputui.probe.steps.loop import Capture, Loop
from gputui.probe.watcher import watcher

loop = Loop()
_compiling = torch.compiler.is_compiling
_frames = torch._C._dynamo.eval_frame
_set_eval_frame = _frames.set_eval_frame  # Looked up now: if it is missing, nothing has been installed yet.
_undo: list[Callable[[], object]] = []


def install() -> None:
    attach()
    watcher.before_finish = loop.catch_up
    os.register_at_fork(after_in_child=loop.stop_awaiting_forward)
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
    loop.stop_awaiting_forward()
    while _undo:
        _undo.pop()()


def _add_hooks() -> None:
    _wrap(torch.autograd, "backward", _backward)
    _wrap(torch.optim.Optimizer, "__init__", _optimizer_init)
    _wrap(_BaseDataLoaderIter, "__next__", _next_batch)
    _wrap(torch.amp.GradScaler, "scale", _scale)
    _wrap(torch.amp.GradScaler, "step", _scaler_step)
    _wrap(torch.cuda.CUDAGraph, "capture_begin", _capture_begin)
    _wrap(torch.cuda.CUDAGraph, "capture_end", _capture_end)
    _wrap(torch.cuda.CUDAGraph, "replay", _replay)
    _wrap(torch, "compile", _compile)
    profilers = torch.autograd.profiler
    for profiler, entry in ((profilers.profile, "_prepare_trace"), (profilers.emit_nvtx, "__enter__")):
        _wrap(profiler, entry, _profiler_starts)
        _wrap(profiler, "__exit__", _profiler_ends)
    _undo.append(register_optimizer_step_pre_hook(_never_compiled(_before_update)).remove)
    _undo.append(register_optimizer_step_post_hook(_never_compiled(_after_update)).remove)
    _never_compiled(_report)


def _wrap(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(_never_compiled(make(original)))
    setattr(owner, name, wrapper)

    def unwrap() -> None:
        # If a library has since wrapped the wrapper, its own wrapper must stay.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)

    _undo.append(unwrap)


def _never_compiled(function: Any) -> Any:
    """Marks a function for torch.compile to skip. After a graph break it would pass for the user's code."""
    if hasattr(_frames, "set_code_exec_strategy"):
        actions = _frames._FrameAction
        _frames.set_code_exec_strategy(
            function.__code__, _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        )
    else:
        _frames.skip_code(function.__code__)  # type: ignore[attr-defined]
    return function


def _report(moment: Callable[..., None], *arguments: Any) -> None:
    """Calls one of the loop's methods, uncompiled. While torch.compile traces, it does nothing."""
    if _compiling():
        return
    if not loop.compiles:
        moment(*arguments)
        return
    callback = _set_eval_frame(None)
    try:
        moment(*arguments)
    finally:
        _set_eval_frame(callback)


def _backward(original: Any) -> Any:
    def backward(tensors: Any, *arguments: Any, **options: Any) -> Any:
        # Activation checkpointing runs backward passes inside the real one.
        if _compiling() or loop.in_backward:
            return original(tensors, *arguments, **options)
        _report(loop.before_backward, tensors)
        loop.in_backward = True
        try:
            result = original(tensors, *arguments, **options)
        finally:
            loop.in_backward = False
        _report(loop.after_backward)
        if watcher.broken:
            # Here and not at the error, which may come while torch is going through its optimizer hooks.
            _report(detach)
        return result

    return backward


def _optimizer_init(original: Any) -> Any:
    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        _report(loop.optimizer_made, self)

    return __init__


def _before_update(optimizer: Any, arguments: Any, options: Any) -> None:
    if not _compiling():
        _report(loop.before_update, optimizer)


def _after_update(optimizer: Any, arguments: Any, options: Any) -> None:
    if not _compiling():
        _report(loop.after_update, optimizer)


def _next_batch(original: Any) -> Any:
    def __next__(self: Any) -> Any:
        _report(loop.before_fetch)
        batch = original(self)
        _report(loop.after_fetch, self, batch)
        return batch

    return __next__


def _scale(original: Any) -> Any:
    def scale(self: Any, outputs: Any) -> Any:
        scaled = original(self, outputs)
        _report(loop.scaled, self, outputs, scaled)
        return scaled

    return scale


def _scaler_step(original: Any) -> Any:
    def step(self: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        result = original(self, optimizer, *arguments, **options)
        _report(loop.after_scaler_step, optimizer)
        return result

    return step


def _capture_begin(original: Any) -> Any:
    def capture_begin(self: Any, *arguments: Any, **options: Any) -> Any:
        result = original(self, *arguments, **options)
        loop.capture = self._gputui = Capture()
        watcher.capturing = True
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
        if capture and (capture.passes or capture.optimizer):
            _report(loop.after_replay, capture)
        return result

    return replay


def _compile(original: Any) -> Any:
    def compile(*arguments: Any, **options: Any) -> Any:
        loop.compiles = True
        loop.stop_awaiting_forward()
        return original(*arguments, **options)

    return compile


def _profiler_starts(original: Any) -> Any:
    def start(self: Any, *arguments: Any, **options: Any) -> Any:
        if self.enabled:
            _report(loop.profiler_starts)
        return original(self, *arguments, **options)

    return start


def _profiler_ends(original: Any) -> Any:
    def end(self: Any, *arguments: Any, **options: Any) -> Any:
        if self.enabled:
            TorchProfiler.held_by_script = False
        return original(self, *arguments, **options)

    return end
