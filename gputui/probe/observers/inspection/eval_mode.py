"""Training that goes on in eval mode after an evaluation.

It takes three signs: a whole model was switched to eval mode, it was then evaluated, and it is still in that
mode at its next few updates. A layer or a backbone that a script keeps in eval mode shows none of the first.
"""

from __future__ import annotations

import weakref
from collections import Counter
from types import FrameType

import torch
from torch import nn
from torch.optim import Optimizer

from gputui.probe.core.backward.losses import BackwardPass
from gputui.probe.core.observer import NEVER, ObserverContext
from gputui.probe.core.script.optimizers import gradients_of, trained_weights, weights_of
from gputui.probe.observers.inspection.base import Inspection
from gputui.protocol import frames
from gputui.torch_tools.modules import Models, children, is_wrapper

_UPDATES_IN_EVAL_MODE = 3
_MOST_UPDATES = 12
"""A model that none of so many updates has trained is a teacher or an average."""
_TRUSTED_AFTER = 20
"""A model that has been switched so often, as a policy is for each action, is no longer followed."""
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


class _Switch:
    def __init__(self, model: nn.Module, *, was_evaluated: bool) -> None:
        self.model = weakref.ref(model)
        self.parts = set(map(id, model.modules()))
        self.line = frames.current_users()
        self.was_evaluated = was_evaluated
        self.calls = self.updates = self.own_updates = 0


class EvalMode(Inspection):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._switches: dict[int, _Switch] = {}
        """The models that are in doubt, by id."""
        self._counts: Counter[int] = Counter()
        self._has_updated = False

    def next_needed_step(self) -> int:
        return self.step if self._switches else NEVER

    def switched_to_eval(self, model: nn.Module) -> None:
        is_trusted = self._counts[id(model)] >= _TRUSTED_AFTER
        if is_trusted or self.found or not (self.script.optimizers.alive and children(model)):
            return
        self._counts[id(model)] += 1
        # The calls of a compiled model cannot be seen. There a switch in mid-training has to do.
        can_see = self.watch_module_calls()
        self._switches[id(model)] = _Switch(model, was_evaluated=self._has_updated and not can_see)
        self.recording.loop.leave_fast_path()

    def pass_starts(self, backward: BackwardPass) -> None:
        if self._switches and backward.trains:
            self.ignore_module_calls()

    def update_ended(self, optimizer: Optimizer, skipped: bool) -> None:
        self._has_updated = True
        if not self._switches:
            return
        self.ignore_module_calls()
        trained = gradients_of(trained_weights(weights_of(optimizer)))
        for key, switch in list(self._switches.items()):
            model = switch.model()
            switch.updates += 1
            if model is None or model.training or not switch.was_evaluated or switch.updates > _MOST_UPDATES:
                del self._switches[key]
            elif any(id(weight) in trained for weight in model.parameters()):
                switch.own_updates += 1
                if switch.own_updates == _UPDATES_IN_EVAL_MODE:
                    del self._switches[key]
                    self._report_if_it_matters(model, switch.line)

    def module_called(self, module: nn.Module, frame: FrameType) -> None:
        for key, switch in list(self._switches.items()):
            if id(module) == key:
                switch.calls += 1
            # Without no_grad, an evaluation shows as a call that no backward pass follows.
            if switch.calls > 1 or (id(module) in switch.parts and not torch.is_grad_enabled()):
                switch.was_evaluated = True
        if all(switch.was_evaluated for switch in list(self._switches.values())):
            self.ignore_module_calls()

    def _report_if_it_matters(self, model: nn.Module, line: frames.Frame | None) -> None:
        parts = list(model.modules())
        if any(part.training for part in parts) or not any(map(_depends_on_the_mode, parts)):
            return
        models = Models()
        whole = next(part for part in parts if not is_wrapper(part))
        # Under Lightning, the model that a script switches is the only one in its own module.
        holders = [
            module for module in models.modules if any(whole is child for child in children(module).values())
        ]
        if not any(other.training and _has_other_weights(other, whole) for other in holders):
            self.report("eval_mode", line, models.name(id(whole)))
        else:
            self._counts[id(model)] = _TRUSTED_AFTER


def _has_other_weights(holder: nn.Module, part: nn.Module) -> bool:
    return len(list(holder.parameters())) > len(list(part.parameters()))


def _depends_on_the_mode(module: nn.Module) -> bool:
    if isinstance(tracks := getattr(module, "track_running_stats", None), bool):
        return tracks
    if isinstance(module, (nn.RNNBase, nn.MultiheadAttention)):
        return module.dropout > 0
    if isinstance(module, _DROPOUTS):
        return module.p > 0
    if type(module).__name__ in ("DropPath", "StochasticDepth"):
        return bool(getattr(module, "drop_prob", None) or getattr(module, "p", None))
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and frames.is_users(code.co_filename) and "training" in code.co_names
