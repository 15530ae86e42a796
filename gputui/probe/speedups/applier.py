"""Meeting a script's loaders, optimizers and models as it first uses them, and applying speed-ups to each.

Its hooks stay if the probe turns itself off, since the user has asked for what they do.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from gputui.probe import failure, link
from gputui.probe.patches import call_uncompiled, never_compiled, wrap_for_good
from gputui.probe.speedups import datasets, fused_optimizer, table
from gputui.probe.speedups.by_hand import Recipe
from gputui.probe.speedups.models import ModelFinder
from gputui.probe.speedups.route import Route
from gputui.probe.watcher import guarded, watcher
from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic
from gputui.protocol.speedups import SpeedUp, in_order

_UPDATES_TO_MEET_ALL = 4
"""After so many updates of a new optimizer, the script has called all the models that it trains."""
_NEVER_MET = {
    **dict.fromkeys(table.FOR_WEIGHTS, "it calls no module, and has no optimizer"),
    **dict.fromkeys(table.FOR_LOADERS, "it trains with no DataLoader"),
    **dict.fromkeys(table.FOR_OPTIMIZERS, "it has no optimizer of torch's"),
    **dict.fromkeys(table.FOR_MODELS, "it calls no module, other than inside its own compiled code"),
}


class Applier:
    def __init__(self, wanted: list[SpeedUp]) -> None:
        self.recipe = Recipe()
        self.on_optimizer: Callable[[Any], None] = lambda optimizer: None
        """Is given each one that the script makes."""
        self.is_in_a_trial = False
        self._wanted = wanted
        self._applied: set[SpeedUp] = set()
        self._applicable: set[SpeedUp] = set()
        self._reasons: dict[SpeedUp, str] = {}
        self._met: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._unused: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The optimizers that have yet to make an update."""
        self._sources: set[tuple[int, int]] = set()
        """Those of the loaders that were read as training began. A script may make new ones each epoch."""
        self._held: dict[tuple[int, int], Any] = {}
        """The latest loader of each source, while it is needed. One with no name dies as its pass begins."""
        self._finder = ModelFinder(functools.partial(_safely, self._meet_model), self._refuse_model)
        self._updates_left = _UPDATES_TO_MEET_ALL
        self._has_said_what_is_left_out = False

    def why_not(self) -> dict[SpeedUp, str]:
        """The reason, for each speed-up that applies to nothing that the script has used so far."""
        return {
            one: self._reasons.get(one, _NEVER_MET[one]) for one in SpeedUp if one not in self._applicable
        }

    def install(self) -> None:
        self._finder.look()
        _call_around(DataLoader, "__init__", after=lambda loader, _: self.recipe.note_making(loader))
        _call_around(DataLoader, "__iter__", before=self._meet_loader, after=datasets.after_a_pass_has_begun)
        _call_around(
            torch.optim.Optimizer, "__init__", after=lambda optimizer, _: self._optimizer_made(optimizer)
        )
        never_compiled(Applier._before_update)
        register_optimizer_step_pre_hook(self._before_update)

    def _optimizer_made(self, optimizer: Any) -> None:
        self.recipe.note_making(optimizer)
        self._unused[id(optimizer)] = optimizer
        self._updates_left = _UPDATES_TO_MEET_ALL
        self._finder.look()
        self.on_optimizer(optimizer)

    def _before_update(self, optimizer: Any, arguments: Any, options: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._updates_left or id(optimizer) not in self._met:
            call_uncompiled(functools.partial(_safely, self._meet_optimizer, optimizer))
        if SpeedUp.FUSED_OPTIMIZER in self._applied:
            call_uncompiled(functools.partial(_safely, fused_optimizer.check_the_layouts, optimizer))

    # Meeting

    def _meet_loader(self, loader: Any) -> None:
        # An evaluation's loader is left alone, as a short trial may never have seen it.
        source = datasets.source_of(loader)
        is_for_training = torch.is_grad_enabled() and (self._updates_left > 0 or source in self._sources)
        if id(loader) not in self._met and is_for_training and not link.in_data_worker():
            self._met[id(loader)] = loader
            self._sources.add(source)
            if self.is_in_a_trial or self._updates_left > 0:
                self._held[source] = loader
            for module in self._apply(table.FOR_LOADERS, loader):
                self.recipe.add_object(loader, module)
        if not watcher.steps_made:
            self.recipe.note_first_pass(loader)
        datasets.before_a_pass(loader)

    def _meet_optimizer(self, optimizer: Any) -> None:
        if id(optimizer) not in self._met:
            self._met[id(optimizer)], self._updates_left = optimizer, _UPDATES_TO_MEET_ALL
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

    def _meet_model(self, model: Any, arguments: Any) -> None:
        route = Route(model, arguments)
        self._meet_weights(route.weights)
        if modules := self._apply(table.FOR_MODELS, route):
            route.take()
            self.recipe.add_model(route, [module.by_hand(route) for module in modules])

    def _refuse_model(self, reason: str) -> None:
        for one in table.FOR_MODELS:
            self._reasons.setdefault(one, reason)

    def _apply(self, speedups: dict[SpeedUp, ModuleType], target: Any) -> list[ModuleType]:
        """Applies those that are wanted and fit the target, and returns their modules."""
        modules = []
        for one, module in speedups.items():
            try:
                reason = module.why_not(target)
                if reason is None and one in self._wanted:
                    module.apply(target)
                    modules.append(module)
                    self._applied.add(one)
            except Exception as error:
                if failure.is_from_a_signal_handler(error):
                    raise
                reason = f"it raised {failure.one_line(error)}"
            if reason is None:
                self._applicable.add(one)
            else:
                self._reasons.setdefault(one, reason)
        if modules:
            self._say_what_is_applied()
        return modules

    # Telling

    def _say_what_is_applied(self) -> None:
        guarded(watcher.facts)(Facts(speedups=[str(one) for one in in_order(self._applied)]))

    def _say_what_is_left_out(self) -> None:
        if self._has_said_what_is_left_out or not self._wanted:
            return
        self._has_said_what_is_left_out = True
        self._say_what_is_applied()
        for one, reason in self.why_not().items():
            if one in self._wanted:
                guarded(watcher.notice)(Topic.SPEEDUP_NOT_APPLIED, f"{one} was not applied: {reason}.")


def _safely(function: Callable[..., None], *arguments: Any) -> None:
    """An error of ours gives a notice, and the script goes on."""
    try:
        function(*arguments)
    except Exception as error:
        if failure.is_from_a_signal_handler(error):
            raise
        words = f"A speed-up may not have been applied: {failure.one_line(error)}."
        guarded(watcher.notice)(Topic.SPEEDUP_NOT_APPLIED, words)


def _call_around(
    owner: Any,
    name: str,
    before: Callable[[Any], None] | None = None,
    after: Callable[[Any, Any], None] | None = None,
) -> None:
    """Gives an object to a function before or after each call of one of its methods, for good.

    `after` also gets the result.
    """

    def make(original: Any) -> Any:
        def method(self: Any, *arguments: Any, **options: Any) -> Any:
            if before and not torch.compiler.is_compiling():
                call_uncompiled(functools.partial(_safely, before, self))
            result = original(self, *arguments, **options)
            if after and not torch.compiler.is_compiling():
                call_uncompiled(functools.partial(_safely, after, self, result))
            return result

        return method

    wrap_for_good(owner, name, make)
