"""Training that goes on in eval mode after an evaluation.

It takes three signs: a whole model was switched to eval mode, it was then evaluated, and it is still in that
mode at its next few updates. A layer or a backbone that a script keeps in eval mode shows none of the first.
"""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any

import torch
from torch import nn

from gputui.probe.inspection.mistakes import Mistakes
from gputui.probe.modules import Models, children, is_wrapper
from gputui.probe.steps.forward import ModuleCalls
from gputui.protocol import frames

_UPDATES_IN_EVAL_MODE = 3
_MOST_UPDATES = 12
"""A model that none of so many updates has trained is a teacher or an average."""
_TRUSTED_AFTER = 20
"""A model that has been switched so often, as a policy is for each action, is no longer followed."""


class _Switch:
    def __init__(self, model: nn.Module, *, was_evaluated: bool) -> None:
        self.model = weakref.ref(model)
        self.parts = set(map(id, model.modules()))
        self.line = frames.current_users()
        self.was_evaluated = was_evaluated
        self.calls = self.updates = self.own_updates = 0


class EvalMode:
    def __init__(self, mistakes: Mistakes, calls: ModuleCalls) -> None:
        self.switches: dict[int, _Switch] = {}
        """The models that are in doubt, by id."""
        self._mistakes, self._calls = mistakes, calls
        self._counts: Counter[int] = Counter()

    def switched(self, model: nn.Module, *, has_trained: bool) -> bool:
        """Notes that a model has gone from training mode to eval mode. Says whether it is followed."""
        if self._counts[id(model)] >= _TRUSTED_AFTER or not children(model):
            return False
        if "eval_mode" in self._mistakes.found:
            return False
        self._counts[id(model)] += 1
        # The calls of a compiled model cannot be seen. There a switch in mid-training has to do.
        can_see = self._calls.listen(self._called)
        self.switches[id(model)] = _Switch(model, was_evaluated=has_trained and not can_see)
        return True

    def before_pass(self) -> None:
        self._calls.forget(self._called)

    def after_update(self, weights: dict[int, Any]) -> None:
        self._calls.forget(self._called)
        for key, switch in list(self.switches.items()):
            model = switch.model()
            switch.updates += 1
            if model is None or model.training or not switch.was_evaluated or switch.updates > _MOST_UPDATES:
                del self.switches[key]
            elif any(id(weight) in weights and weight.grad is not None for weight in model.parameters()):
                switch.own_updates += 1
                if switch.own_updates == _UPDATES_IN_EVAL_MODE:
                    del self.switches[key]
                    self._report(model, switch.line)

    def _called(self, module: nn.Module) -> None:
        for key, switch in list(self.switches.items()):
            if id(module) == key:
                switch.calls += 1
            # Without no_grad, an evaluation shows as a call that no backward pass follows.
            if switch.calls > 1 or (id(module) in switch.parts and not torch.is_grad_enabled()):
                switch.was_evaluated = True
        if all(switch.was_evaluated for switch in list(self.switches.values())):
            self._calls.forget(self._called)

    def _report(self, model: nn.Module, line: frames.Frame | None) -> None:
        parts = list(model.modules())
        if any(part.training for part in parts) or not any(map(_depends_on_the_mode, parts)):
            return
        models = Models()
        whole = next(part for part in parts if not is_wrapper(part))
        # Under Lightning, the model that a script switches is the only one in its own module.
        holders = [one for one in models.modules if any(whole is child for child in children(one).values())]
        if not any(other.training and _has_other_weights(other, whole) for other in holders):
            self._mistakes.add("eval_mode", line, models.name(id(whole)))
        else:
            self._counts[id(model)] = _TRUSTED_AFTER


def _has_other_weights(holder: nn.Module, part: nn.Module) -> bool:
    return len(list(holder.parameters())) > len(list(part.parameters()))


def _depends_on_the_mode(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.batchnorm._NormBase):
        return module.track_running_stats
    if isinstance(module, (nn.RNNBase, nn.MultiheadAttention)):
        return module.dropout > 0
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    if type(module).__name__ in ("DropPath", "StochasticDepth"):
        return bool(getattr(module, "drop_prob", None) or getattr(module, "p", None))
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and frames.is_users(code.co_filename) and "training" in code.co_names
