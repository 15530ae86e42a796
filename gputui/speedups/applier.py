"""Meets a script's loaders, optimizers and models as it first uses them, and applies speed-ups to each.

Its hooks are its own, and stay if the probe turns itself off, since the user has asked for what they do.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from gputui.protocol.facts import Facts
from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.protocol.notices import Topic
from gputui.protocol.speedups import SpeedUp, in_order
from gputui.speedups import fused_optimizer, table, worker_renewal
from gputui.speedups.by_hand import Recipe
from gputui.speedups.forward_wrapper import ForwardWrapper
from gputui.speedups.fresh_batches import Notify
from gputui.speedups.model_finder import ModelFinder
from gputui.torch_tools.patching import AnyFunction, HookedCall, Patches, never_compiled
from gputui.torch_tools.process import in_data_worker

_UPDATES_TO_MEET_ALL = 4
"""After so many updates of a new optimizer, the script has called all the models that it trains."""
_NEVER_MET = {
    **dict.fromkeys(table.FOR_WEIGHTS, "it calls no module, and has no optimizer"),
    **dict.fromkeys(table.FOR_LOADERS, "it trains with no DataLoader"),
    **dict.fromkeys(table.FOR_OPTIMIZERS, "it has no optimizer of torch's"),
    **dict.fromkeys(table.FOR_MODELS, "it calls no module, other than inside its own compiled code"),
}


class WatchedJob(NamedTuple):
    """All that the speed-ups need of whoever watches the job. None of these raises."""

    notice: Notify
    facts: Callable[[Facts], None]
    steps_made: Callable[[], int]


class Applier:
    def __init__(self, wanted: list[SpeedUp], job: WatchedJob) -> None:
        self.recipe = Recipe()
        self.patches = Patches(self._guard)
        self._job = job
        self.is_in_a_trial = False
        self._wanted = wanted
        self._applied: set[SpeedUp] = set()
        self._applicable: set[SpeedUp] = set()
        self._reasons: dict[SpeedUp, str] = {}
        self._met: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._unused: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        """The optimizers that have yet to make an update."""
        self._sources: set[tuple[int, int]] = set()
        """Those of the loaders that were read as training began. A script may make new ones each epoch."""
        self._held: dict[tuple[int, int], DataLoader[Any]] = {}
        """The latest loader of each source, while it is needed. One with no name dies as its pass begins."""
        self._finder = ModelFinder(
            functools.partial(self._guard, self._meet_model), self._refuse_model, job.steps_made
        )
        self._updates_left = _UPDATES_TO_MEET_ALL
        self._has_said_what_is_left_out = False

    def why_not(self) -> dict[SpeedUp, str]:
        """The reason, for each speed-up that applies to nothing that the script has used so far."""
        left_out = [speedup for speedup in SpeedUp if speedup not in self._applicable]
        return {speedup: self._reasons.get(speedup, _NEVER_MET[speedup]) for speedup in left_out}

    def install(self) -> None:
        self._finder.look()
        self.patches.on_undo(self._finder.rest)
        self.patches.listen(DataLoader, "__init__", after=lambda call: self.recipe.note_making(call.instance))
        self.patches.listen(DataLoader, "__iter__", before=self._meet_loader, after=self._pass_began)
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
        self.recipe.note_making(call.instance)
        self._unused[id(call.instance)] = call.instance
        self._updates_left = _UPDATES_TO_MEET_ALL
        self._finder.look()

    @never_compiled
    def _before_update(self, optimizer: Optimizer, arguments: object, options: object) -> None:
        if torch.compiler.is_compiling():
            return
        if self._updates_left or id(optimizer) not in self._met:
            self.patches.run(self._meet_optimizer, optimizer)
        if SpeedUp.FUSED_OPTIMIZER in self._applied:
            self.patches.run(fused_optimizer.check_the_layouts, optimizer, self._job.notice)

    def _pass_began(self, call: HookedCall) -> None:
        worker_renewal.after_a_pass_has_begun(call.instance, call.result, self._job.notice)

    # Meeting

    def _meet_loader(self, call: HookedCall) -> None:
        loader = call.instance
        # An evaluation's loader is left alone, as a short trial may never have seen it.
        source = worker_renewal.source_of(loader)
        is_for_training = torch.is_grad_enabled() and (self._updates_left > 0 or source in self._sources)
        if id(loader) not in self._met and is_for_training and not in_data_worker():
            self._met[id(loader)] = loader
            self._sources.add(source)
            if self.is_in_a_trial or self._updates_left > 0:
                self._held[source] = loader
            for module in self._apply(table.FOR_LOADERS, loader):
                self.recipe.add_object(loader, module)
        if not self._job.steps_made():
            self.recipe.note_first_pass(loader)
        worker_renewal.before_a_pass(loader)

    def _meet_optimizer(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._met:
            self._met[id(optimizer)] = optimizer
            self._updates_left = _UPDATES_TO_MEET_ALL
            self._unused.pop(id(optimizer), None)
            self._meet_weights([weight for group in optimizer.param_groups for weight in group["params"]])
            modules = self._apply(table.FOR_OPTIMIZERS, optimizer)
            if not modules:
                self.recipe.note_leaving_alone(optimizer)
            for module in modules:
                # Now, while its state is only what a checkpoint has given it.
                self.recipe.add_object(optimizer, module, module.by_hand(optimizer))
        if self._updates_left == 1 and self._unused and not self._finder.is_out_of_time():
            return  # Its model may yet come, as a WGAN's generator does in every fifth step.
        self._updates_left -= 1
        if not self._updates_left:
            self._finder.rest()
            if not self.is_in_a_trial:
                self._held.clear()
            self._say_what_is_left_out()

    def _meet_weights(self, weights: list[torch.Tensor]) -> None:
        for module in self._apply(table.FOR_WEIGHTS, weights):
            self.recipe.add_switch(module.by_hand(weights))

    def _meet_model(self, model: Module, arguments: list[object]) -> None:
        wrapper = ForwardWrapper(model, arguments)
        self._meet_weights(wrapper.weights)
        if modules := self._apply(table.FOR_MODELS, wrapper):
            wrapper.install()
            self.recipe.add_model(wrapper, [module.by_hand(wrapper) for module in modules])

    def _refuse_model(self, reason: str) -> None:
        for speedup in table.FOR_MODELS:
            self._reasons.setdefault(speedup, reason)

    def _apply(self, speedups: dict[SpeedUp, ModuleType], target: object) -> list[ModuleType]:
        """Applies those that are wanted and fit the target, and returns their modules."""
        modules = []
        for speedup, module in speedups.items():
            try:
                reason = module.why_not(target)
                if reason is None and speedup in self._wanted:
                    module.apply(target)
                    modules.append(module)
                    self._applied.add(speedup)
            except Exception as error:
                reraise_if_the_scripts(error)
                reason = f"it raised {one_line(error)}"
            if reason is None:
                self._applicable.add(speedup)
            else:
                self._reasons.setdefault(speedup, reason)
        if modules:
            self._say_what_is_applied()
        return modules

    # Telling

    def _say_what_is_applied(self) -> None:
        self._job.facts(Facts(speedups=[str(speedup) for speedup in in_order(self._applied)]))

    def _say_what_is_left_out(self) -> None:
        if self._has_said_what_is_left_out or not self._wanted:
            return
        self._has_said_what_is_left_out = True
        self._say_what_is_applied()
        for speedup, reason in self.why_not().items():
            if speedup in self._wanted:
                self._job.notice(Topic.SPEEDUP_NOT_APPLIED, f"{speedup} was not applied: {reason}.")
