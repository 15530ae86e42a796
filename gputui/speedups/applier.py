"""Meets a script's loaders, optimizers and models as it first uses them, and applies speed-ups to each.

Its hooks are its own, and stay if the probe turns itself off, since the user has asked for what they do.
"""

from __future__ import annotations

import functools
import weakref
from types import ModuleType

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.protocol.notices import Topic
from gputui.protocol.speedups import SpeedUp
from gputui.speedups import fused_optimizer, table
from gputui.speedups.data.loaders import Loaders
from gputui.speedups.forward_wrapper import ForwardWrapper
from gputui.speedups.model_finder import ModelFinder
from gputui.speedups.switchboard import Switchboard, WatchedJob
from gputui.torch_tools.patching import AnyFunction, HookedCall, Patches, never_compiled

_UPDATES_TO_MEET_ALL = 4
"""After so many updates of a new optimizer, the script has called all the models that it trains."""
_NEVER_MET = {
    **dict.fromkeys(table.FOR_WEIGHTS, "it calls no module, and has no optimizer"),
    **dict.fromkeys((SpeedUp.WORKERS, SpeedUp.CACHE_DATA), "it trains with no DataLoader"),
    **dict.fromkeys(table.FOR_OPTIMIZERS, "it has no optimizer of torch's"),
    **dict.fromkeys(table.FOR_MODELS, "it calls no module, other than inside its own compiled code"),
}


class Applier:
    def __init__(self, wanted: list[SpeedUp], job: WatchedJob, *, is_auto: bool = False) -> None:
        self.patches = Patches(self._guard)
        self.board = Switchboard(wanted, job, is_auto=is_auto)
        self._job = job
        self._met: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._unused: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        """The optimizers that have yet to make an update."""
        self._finder = ModelFinder(
            functools.partial(self._guard, self._meet_model), self._refuse_model, job.steps_made
        )
        self._updates_left = _UPDATES_TO_MEET_ALL
        self._has_said_what_is_left_out = False

    def why_not(self) -> dict[SpeedUp, str]:
        """The reason, for each speed-up that applies to nothing that the script has used so far."""
        left_out = [speedup for speedup in SpeedUp if speedup not in self.board.applicable]
        return {
            speedup: self.board.reasons.get(speedup, _NEVER_MET.get(speedup, "it calls no module"))
            for speedup in left_out
        }

    def install(self) -> None:
        self._finder.look()
        self.patches.on_undo(self._finder.rest)
        Loaders(self.board, self.patches, lambda: self._updates_left > 0)
        self.patches.listen(Optimizer, "__init__", after=self._optimizer_made)
        self.patches.on_undo(register_optimizer_step_pre_hook(self._before_update).remove)

    def _guard(self, function: AnyFunction, *arguments: object) -> None:
        """An error of ours gives a notice, and the script goes on."""
        try:
            function(*arguments)
        except Exception as error:
            reraise_if_the_scripts(error)
            self._job.notice(
                Topic.SPEEDUP_NOT_APPLIED, f"A speed-up may not have been applied: {one_line(error)}."
            )

    def _optimizer_made(self, call: HookedCall) -> None:
        self._unused[id(call.instance)] = call.instance
        self._updates_left = _UPDATES_TO_MEET_ALL
        self._finder.look()

    @never_compiled
    def _before_update(self, optimizer: Optimizer, arguments: object, options: object) -> None:
        if torch.compiler.is_compiling():
            return
        if self._updates_left or id(optimizer) not in self._met:
            self.patches.run(self._meet_optimizer, optimizer)
        if SpeedUp.FUSED_OPTIMIZER in self.board.in_use:
            self.patches.run(fused_optimizer.check_the_layouts, optimizer, self._job.notice)

    def _meet_optimizer(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._met:
            self._met[id(optimizer)] = optimizer
            self._updates_left = _UPDATES_TO_MEET_ALL
            self._unused.pop(id(optimizer), None)
            self._meet_weights([weight for group in optimizer.param_groups for weight in group["params"]])
            self._apply(table.FOR_OPTIMIZERS, optimizer)
        if self._updates_left == 1 and self._unused and not self._finder.is_out_of_time():
            return  # Its model may yet come, as a WGAN's generator does in every fifth step.
        self._updates_left -= 1
        if not self._updates_left:
            self._finder.rest()
            self._say_what_is_left_out()

    def _meet_weights(self, weights: list[torch.Tensor]) -> None:
        self._apply(table.FOR_WEIGHTS, weights)

    def _meet_model(self, model: Module, arguments: list[object]) -> None:
        wrapper = ForwardWrapper(model, arguments)
        self._meet_weights(wrapper.weights)
        if self._apply(table.FOR_MODELS, wrapper):
            wrapper.install()

    def _refuse_model(self, reason: str) -> None:
        for speedup in table.FOR_MODELS:
            self.board.reasons.setdefault(speedup, reason)

    def _apply(self, speedups: dict[SpeedUp, ModuleType], target: object) -> list[ModuleType]:
        """Applies those that are wanted and fit the target, and returns their modules."""
        modules = []
        for speedup, module in speedups.items():
            try:
                reason = module.why_not(target)
                if reason is None and speedup in self.board.wanted:
                    module.apply(target)
                    modules.append(module)
                    self.board.use(speedup)
            except Exception as error:
                reraise_if_the_scripts(error)
                reason = f"it raised {one_line(error)}"
            if reason is None:
                self.board.applicable.add(speedup)
            else:
                self.board.reasons.setdefault(speedup, reason)
        return modules

    # Telling

    def _say_what_is_left_out(self) -> None:
        if self._has_said_what_is_left_out or not self.board.wanted:
            return
        self._has_said_what_is_left_out = True
        self.board.say_what_is_in_use()
        for speedup, reason in self.why_not().items():
            if speedup in self.board.wanted:
                self._job.notice(Topic.SPEEDUP_NOT_APPLIED, f"{speedup} was not applied: {reason}.")
