"""Meets a script's loaders, optimizers and models as it first uses them, and gives each its speed-ups.

Its hooks are its own, and stay if the probe turns itself off, since the user has asked for what they do.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterable

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.protocol.speedups import SpeedUp
from gputui.speedups import switches
from gputui.speedups.budgets import TimeBudget
from gputui.speedups.check import traced_code
from gputui.speedups.check.random_state import Reseeding
from gputui.speedups.choice.chooser import Chooser
from gputui.speedups.data.loaders import Loaders
from gputui.speedups.fused_optimizer import Fusing
from gputui.speedups.models.checked_changes import CHANGES
from gputui.speedups.models.forward_wrapper import ForwardWrapper, ModelWrapper
from gputui.speedups.models.model_finder import ModelFinder
from gputui.speedups.replay import update
from gputui.speedups.replay.backward_thread import on_the_scripts_thread
from gputui.speedups.replay.backward_use import BackwardWatch
from gputui.speedups.replay.graph_maker import ReplayTools
from gputui.speedups.replay.module_walks import ModuleWalks
from gputui.speedups.switchboard import Switchboard, WatchedJob
from gputui.speedups.vram import Vram
from gputui.torch_private import speedups as private
from gputui.torch_private.core import NO_PASS, RUN_BACKWARD, running_pass_id
from gputui.torch_tools.own_work import own_work
from gputui.torch_tools.patching import AnyFunction, HookedCall, Patches, is_compiling, never_compiled

_UPDATES_TO_MEET_ALL = 4
"""After so many updates of a new optimizer, the script has called all the models that it trains."""
_UPDATES_TO_TAKE_THE_LEAD = 20
_SHARE_FOR_COLLECTING = 0.01
_FOR_MODELS = (
    *(change.speedup for change in CHANGES if change.speedup not in switches.SPEEDUPS),
    SpeedUp.REPLAY,
    SpeedUp.CUDA_GRAPHS,
)


class Applier:
    def __init__(
        self, wanted: Iterable[SpeedUp], job: WatchedJob, *, is_auto: bool = False, times_the_job: bool = True
    ) -> None:
        self.patches = Patches(self._guard)
        self.board = Switchboard(wanted, job, is_auto=is_auto)
        self.chooser = Chooser(self.board, times_the_job=times_the_job)
        self.models: weakref.WeakSet[Module] = weakref.WeakSet()
        """Those that the script calls itself."""
        self._fusings: dict[int, Fusing] = {}
        """By the id of each optimizer that has made an update."""
        self._unused: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        """The optimizers that have yet to make one."""
        self._leader: int | None = None
        """The id of the optimizer whose updates end the steps."""
        self._updates_since_the_leaders = 0
        self._updates_left = _UPDATES_TO_MEET_ALL
        self._finder = ModelFinder(
            functools.partial(self._guard, self._meet_model), self._refuse_model, job.steps_made
        )
        self._wrappers: weakref.WeakSet[ForwardWrapper] = weakref.WeakSet()
        self._tools: dict[torch.device, ReplayTools] = {}
        self._backward_watch = BackwardWatch()
        self._walks = ModuleWalks(self.board, self.patches)
        self._for_collecting = TimeBudget(_SHARE_FOR_COLLECTING)

    def install(self) -> None:
        patches = self.patches
        self._finder.look()
        patches.on_undo(self._finder.rest)
        patches.on_undo(self._remove_the_wrappers)
        patches.on_undo(lambda: setattr(own_work, "times_plain_steps", False))
        Reseeding.listen(patches)
        traced_code.listen(patches)
        Loaders(self.board, patches, lambda: self._updates_left > 0)
        patches.listen(Optimizer, "__init__", after=self._optimizer_made)
        patches.listen(Module, "eval", before=lambda call: self.chooser.evaluation_begins())
        patches.listen(torch.cuda, "empty_cache", before=lambda call: self._free_dropped_models())
        for module in (torch.autograd, torch.autograd.graph):
            patches.listen(module, RUN_BACKWARD, before=self._pass_starts)
            patches.wrap(module, RUN_BACKWARD, functools.partial(on_the_scripts_thread, self.board))
        patches.on_undo(register_optimizer_step_pre_hook(self._before_update).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._after_update).remove)

    def _guard(self, function: AnyFunction, *arguments: object) -> None:
        """An error of ours gives a notice, and the script goes on."""
        try:
            function(*arguments)
        except Exception as error:
            reraise_if_the_scripts(error)
            self.board.notify("A speed-up", f"may not have been applied: {one_line(error)}")

    # Optimizers and steps

    def _optimizer_made(self, call: HookedCall) -> None:
        self._unused[id(call.instance)] = call.instance
        self._updates_left = _UPDATES_TO_MEET_ALL
        self._finder.look()
        if self.chooser.steps:
            self._free_dropped_models()

    @never_compiled
    def _before_update(self, optimizer: Optimizer, arguments: object, options: object) -> None:
        if (
            not is_compiling()
            and SpeedUp.FUSED_OPTIMIZER in self.board.in_use
            and id(optimizer) in self._fusings
        ):
            self.patches.run(self._fusings[id(optimizer)].before_update, optimizer)

    @never_compiled
    def _after_update(self, optimizer: Optimizer, arguments: object, options: object) -> None:
        if not is_compiling():
            self.patches.run(self._update_ended, optimizer)

    def _update_ended(self, optimizer: Optimizer) -> None:
        if private.is_capturing():
            return
        key = id(optimizer)
        if key not in self._fusings:
            self._meet_optimizer(optimizer)
        self._updates_since_the_leaders += 1
        if self._leader not in self._fusings or self._updates_since_the_leaders > _UPDATES_TO_TAKE_THE_LEAD:
            self._leader = key
        if key == self._leader:
            self._updates_since_the_leaders = 0
            weights = optimizer.param_groups[0]["params"]
            self.chooser.step_ended(weights[0].device if weights else torch.device("cpu"))
        self._fusings[key].after_update(optimizer)
        if self._updates_left:
            self._count_down()

    def _pass_starts(self, call: HookedCall) -> None:
        """In a script that updates its weights by hand, a step is the probe's, or else a backward pass."""
        self._backward_watch.pass_starts(call)
        if self._fusings or self._unused or running_pass_id() != NO_PASS or private.is_capturing():
            return
        if isinstance(loss := call.arguments[0][0], torch.Tensor) and call.argument(6, "accumulate_grad"):
            job = self.board.job
            if not job.counts_steps or job.steps_made() > self.chooser.steps:
                self.chooser.step_ended(loss.device)

    def _meet_optimizer(self, optimizer: Optimizer) -> None:
        self._fusings[id(optimizer)] = Fusing(self.board)
        weakref.finalize(optimizer, self._fusings.pop, id(optimizer))
        self._updates_left = _UPDATES_TO_MEET_ALL
        self._unused.pop(id(optimizer), None)
        switches.apply([weight for group in optimizer.param_groups for weight in group["params"]], self.board)
        if not self.board.wanted.isdisjoint({SpeedUp.REPLAY, SpeedUp.CUDA_GRAPHS}):
            update.take_over(optimizer, self.board)

    def _count_down(self) -> None:
        if self._updates_left == 1 and self._unused and not self._finder.is_out_of_time():
            return  # Its model may yet come, as a WGAN's generator does in every fifth step.
        self._updates_left -= 1
        if not self._updates_left:
            self._finder.rest()
            self.board.say_what_does_not_apply()

    # Models

    def _meet_model(self, model: Module) -> None:
        self.models.add(model)
        weights: list[torch.Tensor] = list(model.parameters())
        switches.apply(weights, self.board)
        self.board.has_a_static_graph = self._finder.has_met_a_static_graph
        if earlier := ForwardWrapper.of(model):  # It has been found before, on another device.
            earlier.remove()
        self._wrappers.add(ModelWrapper(model, weights[0].device, self._tools_for(weights[0].device)))

    def _meet_part(self, device: torch.device, part: Module) -> None:
        if not ForwardWrapper.of(part):
            self._wrappers.add(ForwardWrapper(part, device, self._tools_for(device)))

    def _tools_for(self, device: torch.device) -> ReplayTools:
        if device not in self._tools:
            take_part = functools.partial(self._meet_part, device)
            self._tools[device] = ReplayTools(
                self.board, self.patches, Vram(device), self._backward_watch, self._walks, take_part
            )
        return self._tools[device]

    def release_graphs(self) -> None:
        for tools in self._tools.values():
            tools.vram.release_graphs()

    def _refuse_model(self, reason: str) -> None:
        for speedup in _FOR_MODELS:
            self.board.fits(speedup, reason)

    def _remove_the_wrappers(self) -> None:
        for wrapper in list(self._wrappers):
            wrapper.remove()

    def _free_dropped_models(self) -> None:
        """A wrapper and its model hold each other, so the script's `del` alone frees neither."""
        if self._wrappers and self._for_collecting.is_due and not own_work.is_under_way():
            with self._for_collecting.spending():
                gc.collect()
