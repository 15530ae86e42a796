"""Noticing passes whose gradients the script clears before the update. Their losses are not the step's.

An adversarial attack makes such passes, and so do SAM and a script that skips a bad batch.
"""

from __future__ import annotations

from gputui.probe.core.backward.passes import Passes
from gputui.probe.core.script.optimizers import Optimizers
from gputui.probe.core.steps.readout import Scalar
from gputui.torch_private.core import weak_tensor_reference

_WATCHED_STEPS = 100


class ClearedGradients:
    def __init__(self, optimizers: Optimizers) -> None:
        self.steps_to_watch = 0
        """After a clearing, so many steps are watched pass by pass. Otherwise only the timed ones are."""
        self.one_pass_is_usual = False
        """Whether the last step had one pass. One pass then leaves gradients, even if nobody has looked."""
        self._optimizers = optimizers

    def after_pass(self, passes: Passes) -> None:
        weight = self._optimizers.first_weight()
        gradient = None if weight is None else weight.grad
        passes.gradient = None if gradient is None else weak_tensor_reference(gradient)

    def before_another_pass(self, passes: Passes) -> None:
        had_gradients = passes.gradient is not None or self.one_pass_is_usual
        if had_gradients and all(weight.grad is None for weight in self._optimizers.weights()):
            passes.cleared = len(passes.losses)
            self.steps_to_watch = _WATCHED_STEPS

    def take_cleared(self, passes: Passes) -> list[Scalar]:
        """At an update, takes the losses of the cleared passes out of the step."""
        self.steps_to_watch = max(self.steps_to_watch - 1, 0)
        self.one_pass_is_usual = passes.count == 1
        # A script that puts gradients of its own in place, as PCGrad does, has made them from all the passes.
        if not passes.cleared or passes.gradient is None or passes.gradient.expired():
            return []
        cleared, passes.losses = passes.losses[: passes.cleared], passes.losses[passes.cleared :]
        return cleared
