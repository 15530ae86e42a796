"""Mistakes with gradients: never cleared, used by no optimizer, or clipped while still scaled."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from gputui.probe.core.backward.losses import BackwardPass
from gputui.probe.core.observer import ObserverContext
from gputui.probe.core.script import Script
from gputui.probe.core.script.optimizers import gradients_of, trained_weights, weights_of
from gputui.probe.core.steps.deferred import Numbers
from gputui.probe.observers.inspection.base import Inspection, listed
from gputui.protocol import frames
from gputui.torch_private.inspection import has_unscaled, initial_scale
from gputui.torch_tools import summaries
from gputui.torch_tools.modules import Models
from gputui.torch_tools.patching import AnyFunction, is_traced

_UPDATES_IN_A_ROW = 2
_STEPS_UNCHANGED = 2
_SCALED_LIMIT = 1000
"""A limit this large has been multiplied by the scale, which is right too, or only measures the norm."""


def _fills_gradients(backward: BackwardPass, script: Script) -> bool:
    """Whether it adds to the `grad` of every weight that it reaches, and those can be read."""
    return backward.accumulate_grad and not backward.inputs and script.layout.keeps_gradients


class StaleGradients(Inspection):
    """Gradients that are carried from one update into the next.

    Their values are compared, since a tensor's version does not move under `grad.data.zero_()`.
    """

    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._left: dict[int, float] = {}
        """By each weight's id: the size of its gradient after its last update, until a pass meets it."""
        self._carried: set[int] = set()
        """The weights whose old gradient every pass since their last update has added to."""
        self._streaks: Counter[int] = Counter()
        self._line: frames.Frame | None = None

    def early_pass_starts(self, backward: BackwardPass) -> None:
        if _fills_gradients(backward, self.script):
            leaves = backward.graph.leaves
            use = partial(self._met, list(leaves), frames.current_users())
            self.read_later(summaries.largest(gradients_of(leaves)), use)

    def early_update_ended(self, optimizer: Optimizer) -> None:
        weights = trained_weights(weights_of(optimizer))
        self.read_later(summaries.largest(gradients_of(weights)), partial(self._updated, list(weights)))

    def _met(self, weights: list[int], line: frames.Frame | None, sizes: Numbers) -> None:
        for key in weights:
            size, left = sizes.get(key, 0.0), self._left.pop(key, None)
            if size == 0:
                self._carried.discard(key)
            elif repr(size) == repr(left):  # By repr, so that NaN equals NaN.
                self._carried.add(key)
                self._line = line

    def _updated(self, weights: list[int], sizes: Numbers) -> None:
        for key in weights:
            self._streaks[key] = self._streaks[key] + 1 if key in self._carried else 0
            self._carried.discard(key)
        self._left.update(sizes)
        stale = [key for key in weights if self._streaks[key] >= _UPDATES_IN_A_ROW]
        if stale and not self.found:
            names = [] if len(stale) == len(sizes) else list(filter(None, map(Models().name, stale)))
            self.report("grads_not_cleared", self._line, listed(names) or None)


class StrayWeights(Inspection):
    """Weights that get gradients, but that no optimizer holds and nothing else changes."""

    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._reached: set[int] = set()
        """The ids of the tensors that passes have given gradients."""
        self._held: set[int] = set()
        """Those that an optimizer has held."""
        self._since: dict[int, tuple[int, int]] = {}
        """For each of the others: its checksum, and the step since which it has had that."""
        self._has_updated = self._trains_copies = False

    def early_pass_starts(self, backward: BackwardPass) -> None:
        if not _fills_gradients(backward, self.script):
            return
        self._reached.update(backward.graph.leaves)
        self._held.update(map(id, self.script.optimizers.weights()))
        strays = {key: weight for key, weight in backward.graph.parameters.items() if key not in self._held}
        if strays and self.script.optimizers.alive:
            self.read_later(
                summaries.checksums(strays), partial(self._compare, self.step, frames.current_users())
            )

    def early_update_ended(self, optimizer: Optimizer) -> None:
        weights = trained_weights(weights_of(optimizer))
        self._has_updated = True
        self._held.update(weights)
        if not gradients_of(weights).keys() <= self._reached:
            self._trains_copies = True  # Such as master weights in fp32, which stand for the model's.

    def _compare(self, step: int, line: frames.Frame | None, checksums: Numbers) -> None:
        unchanged = []
        for key, checksum in checksums.items():
            if key not in self._since or self._since[key][0] != checksum:
                self._since[key] = checksum, step
            elif step - self._since[key][1] >= _STEPS_UNCHANGED and key not in self._held:
                unchanged.append(key)
        if unchanged and self._has_updated and not self._trains_copies:
            self._held.update(unchanged)  # Each is looked up only once.
            self._name_and_report(unchanged, line)

    def _name_and_report(self, strays: list[int], line: frames.Frame | None) -> None:
        models, names = Models(), set()
        for key in strays:
            owner = models.owner(key)
            # A network in eval mode, such as a teacher or a perceptual loss, is not meant to be trained.
            if owner is None or owner.training:
                names.add(models.name(key) or "a parameter outside any module")
        if names:
            self.report("not_in_optimizer", line, listed(sorted(names)))


class ScaledClipping(Inspection):
    """Gradients that are clipped while they still carry a GradScaler's factor."""

    is_per_training = False  # A script may hold its wrappers under names of its own.

    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._scaler: GradScaler | None = None
        self._is_suspect = False
        """Whether the gradients of the latest pass were clipped before any was unscaled."""
        self._line: frames.Frame | None = None
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            self.patches.wrap(torch.nn.utils.clip_grad, name, self._wrap_clipping, also_in=torch.nn.utils)

    def early_pass_starts(self, backward: BackwardPass) -> None:
        self._scaler = backward.scaler
        self._is_suspect = False

    def early_scaler_steps(self) -> None:
        """Only now is it sure that the scaler divides them, and that the script has not done so by hand."""
        if self._is_suspect:
            self.report("clip_before_unscale", self._line)

    def early_steps_end(self) -> None:
        self._scaler = None
        self._is_suspect = False

    def _wrap_clipping(self, original: AnyFunction) -> AnyFunction:
        def clip(*arguments: Any, **options: Any) -> Any:
            if not is_traced() and self._scaler is not None:
                limit = (
                    arguments[1] if len(arguments) > 1 else options.get("max_norm", options.get("clip_value"))
                )
                self.patches.run(self._clipped, self._scaler, limit)
            return original(*arguments, **options)

        return clip

    def _clipped(self, scaler: GradScaler, limit: object) -> None:
        if not isinstance(limit, (int, float)) or limit >= _SCALED_LIMIT or initial_scale(scaler) == 1:
            return
        if self.recording.passes.current().is_mid_step and not has_unscaled(scaler):
            self._is_suspect = True
            self._line = frames.current_users()
