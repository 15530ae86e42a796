"""Sends a module's calls through the speed-ups. Its copies and its checkpoints stay as they are."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from gputui.capture.graphs import GraphPool
from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.protocol.speedups import SpeedUp, in_order
from gputui.speedups import NO_GPU, switches
from gputui.speedups.check.footprint import Footprint
from gputui.speedups.check.values import Flat, flatten, flatten_arguments
from gputui.speedups.models.change import Subject
from gputui.speedups.models.checked_changes import CheckedChanges, Variant
from gputui.speedups.models.stand_in import StandIn, is_optimized_module
from gputui.speedups.replay.graph_maker import ReplayTools
from gputui.speedups.replay.graphed_pass import GraphedPass
from gputui.speedups.replay.pending_pass import replay
from gputui.speedups.replay.replayer import Replayer
from gputui.torch_private import core
from gputui.torch_private import speedups as private
from gputui.torch_tools.own_work import own_work
from gputui.torch_tools.patching import AnyFunction, is_compiling, never_compiled

_NEVER_RAISE = switches.SPEEDUPS | {SpeedUp.NO_CHECKPOINTING, SpeedUp.ATTENTION}
"""They run the model's code as it is. Calling it again would repeat what it has done so far."""


class _Plan(NamedTuple):
    run: AnyFunction
    speedups: tuple[SpeedUp, ...] = ()
    """Those that it runs with."""
    is_a_replay: bool = False


class ForwardWrapper(StandIn):
    """For a part of a model, which is only replayed."""

    changes_under_way: Variant = ()
    """Those of the model that is being called. A part's graphs are only for the ones they were made with."""

    def __init__(self, module: Module, device: torch.device, tools: ReplayTools) -> None:
        super().__init__(module)
        self.device = device
        self._tools, self._board = tools, tools.board
        self._replayer = Replayer(module, device, tools, has_parts=not is_optimized_module(module))
        self._is_running = False

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or self._is_running or not self._board.set_ups.is_their_thread() or _is_unusual():
            return self.plain(*args, **kwargs)
        self._is_running, outer_changes = True, ForwardWrapper.changes_under_way
        try:
            plan = self._guarded_plan(args, kwargs)
            if own_work.wrapped_call:
                own_work.wrapped_call(self.module, sys._getframe(1), plan.is_a_replay)
            try:
                return plan.run(*args, **kwargs)
            except torch.OutOfMemoryError as error:
                if not (plan.speedups or self._tools.vram.has_graphs):
                    raise
                reason = f"it raised {one_line(error)}"
                suspects = {*plan.speedups} & {SpeedUp.NO_CHECKPOINTING} or {*plan.speedups, SpeedUp.REPLAY}
            except Exception as error:
                reraise_if_the_scripts(error)
                reason, suspects = f"it raised {one_line(error)}", {*plan.speedups} - _NEVER_RAISE
                if not suspects:
                    raise
            del plan
            return self._call_again(args, kwargs, suspects, reason)
        finally:
            self._is_running, ForwardWrapper.changes_under_way = False, outer_changes

    def _guarded_plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Plan:
        try:
            return self._plan(flatten_arguments(args, kwargs))
        except Exception as error:
            reraise_if_the_scripts(error)
            self.remove()
            self._without_changes()
            self._board.notify(
                "Each speed-up", f"has left {type(self.module).__name__} alone after {one_line(error)}"
            )
            return _Plan(self.plain)

    def _plan(self, inputs: Flat) -> _Plan:
        return self._replayed(self.plain, (), inputs)

    def _replayed(self, function: AnyFunction, speedups: tuple[SpeedUp, ...], inputs: Flat) -> _Plan:
        if self.device.type != GraphPool.device_type or SpeedUp.REPLAY in self._board.paused:
            return _Plan(function, speedups)
        if SpeedUp.REPLAY not in self._board.wanted:
            self._replayer.release()
            if self._has_no_use():
                self.remove()
            return _Plan(function, speedups)
        run = self._replayer.plan(function, ForwardWrapper.changes_under_way, inputs)
        if isinstance(run, GraphedPass):
            return _Plan(
                lambda *args, **kwargs: replay(run, inputs.tensors), (SpeedUp.REPLAY,), is_a_replay=True
            )
        return _Plan(run, speedups)

    def _call_again(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], suspects: set[SpeedUp], reason: str
    ) -> Any:
        """Plainly, and with all the memory. If that raises too, the error is the script's own."""
        self._without_changes()
        self._tools.vram.release_graphs()
        with self._board.pausing(SpeedUp.REPLAY):  # Or its parts would be captured again at once.
            result = self.plain(*args, **kwargs)
        for speedup in in_order(suspects):
            self._board.turn_off(speedup, reason)
        return result

    def _has_no_use(self) -> bool:
        """Apart from replaying."""
        return True

    def _without_changes(self) -> None: ...


class ModelWrapper(ForwardWrapper):
    """For a module that the script calls itself. Its training calls may be changed, too."""

    def __init__(self, module: Module, device: torch.device, tools: ReplayTools) -> None:
        super().__init__(module, device, tools)
        self._changes: CheckedChanges | None = None
        self._footprint = Footprint(device)
        self._training_calls = 0
        tools.vram.model_met()
        self._trains_in_eval_mode = True
        self._board.fits(SpeedUp.REPLAY, None if device.type == GraphPool.device_type else NO_GPU)

    def _plan(self, inputs: Flat) -> _Plan:
        self._tools.vram.note_a_call(inputs.size)
        self._trains_in_eval_mode &= not self.module.training
        if not (torch.is_grad_enabled() and (self.module.training or self._trains_in_eval_mode)):
            return self._replayed(self.plain, (), inputs)
        self._training_calls += 1
        if self._changes is None:
            # The first call may be setting things up, or compiling.
            is_ready = (
                self._training_calls > 1 and Footprint.can_be_taken() and self._board.set_ups.take_a_turn()
            )
            return _Plan(functools.partial(self._follow, inputs) if is_ready else self.plain)
        variant = self._changes.choose(inputs, self._replayer.has_a_graph)
        ForwardWrapper.changes_under_way = variant
        return self._replayed(
            self._changes.function(variant), tuple([change.speedup for change in variant]), inputs
        )

    def _follow(self, inputs: Flat, /, *args: Any, **kwargs: Any) -> Any:
        with self._footprint.following_the_script(self.module):
            result = self.plain(*args, **kwargs)
        self._tools.patches.run(self._choose_the_changes, inputs, result)
        return result

    def _choose_the_changes(self, inputs: Flat, result: object) -> None:
        self._footprint.add_backward(flatten(result).tensors)
        subject = Subject(self.module, self._footprint, self._board, self._tools.vram)
        self._changes = CheckedChanges(subject, self.plain, inputs)
        if self._has_no_use() and not (
            self.device.type == GraphPool.device_type and SpeedUp.REPLAY in self._board.wanted
        ):
            self.remove()

    def _has_no_use(self) -> bool:
        changes = self._changes
        return changes is not None and self._board.wanted.isdisjoint(
            change.speedup for change in changes.changes
        )

    def _without_changes(self) -> None:
        ForwardWrapper.changes_under_way = ()
        if self._changes:
            self._changes.switch(())


@never_compiled
def _is_unusual() -> bool:
    """Whether the call is a part of something that a speed-up would disturb, or that must repeat exactly."""
    compiler = core.set_frame_compiler(None)
    if compiler is not None:
        core.set_frame_compiler(compiler)
        return True
    return (
        own_work.thread is not None
        or Footprint.is_being_taken
        or core.running_pass_id() != core.NO_PASS
        or private.is_in_autograd_function()
        or private.are_saved_tensors_hooked()
        or core.count_dispatch_modes() > 0
        or core.is_in_torch_func()
        or private.is_jit_tracing()
        or torch.is_anomaly_enabled()
        or private.is_capturing()
    )
