"""Decides when the weights and their gradients are looked at.

Until a change has been seen, that is in every step, so that "no weight changed" holds up to the last one.
After that they are checked at ever longer intervals, and once more at the end.
"""

from __future__ import annotations

import time

from torch import Tensor
from torch.optim import Optimizer

from gputui.probe.core.backward.losses import BackwardPass
from gputui.probe.core.observer import NEVER, Observer, ObserverContext
from gputui.probe.core.script.optimizers import can_change_weights, trained_weights, weights_of
from gputui.probe.observers.weights.evidence import LearningEvidence
from gputui.protocol import frames
from gputui.protocol.facts import Facts

_CHECK_EVERY_S = 10.0
_LEAST_IDLE_UPDATES = 20
"""Updates with no pass before them are looked at only from this count on. A library may well make a few."""


class WeightWatch(Observer):
    is_per_training = True

    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._evidence = LearningEvidence(self.read_later, self.recording.send)
        self._begun: set[int] = set()
        """The optimizers whose weights have been seen before their first update."""
        self._has_updated = False
        self._step_of_the_last_pass = 0
        self._is_first_pass = False
        """Whether the latest pass was its step's first."""
        self._idle_updates, self._idle_check = 0, _LEAST_IDLE_UPDATES
        self._check_step, self._checked_at = 2, time.monotonic()
        if self.script.only_losses:
            self._evidence.give_up()

    def next_needed_step(self) -> int:
        if self.script.only_losses:
            return NEVER
        is_waiting = self._evidence.wants_gradients and self.script.optimizers.alive
        return 0 if is_waiting or self.script.early_steps.are_wanted else self._check_step

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self._begun.discard(id(optimizer))

    def only_losses_wanted(self) -> None:
        self._evidence.give_up()
        self._evidence.send_later()

    def early_steps_begin(self) -> None:
        self._check_step = self.step + 1
        if line := frames.current_users():
            self.recording.facts(Facts(backward_line=str(line)))

    def pass_starts(self, backward: BackwardPass) -> None:
        step = self.step
        if not backward.trains or step < self.next_needed_step():
            return
        self._is_first_pass = step != self._step_of_the_last_pass
        self._step_of_the_last_pass = step
        self._evidence.note_pass()
        # Where a library shards the weights, they are read only at an update, when all are in place.
        can_read = self.script.layout.keeps_gradients and self.script.optimizers.alive
        if self._is_first_pass and can_read and not (self._has_updated or self.script.early_steps.are_on):
            self._look_at_weights(self._trained_weights(), step - 1)

    def early_pass_starts(self, backward: BackwardPass) -> None:
        if not self.script.layout.keeps_gradients:
            return
        for optimizer in self.script.optimizers.all():
            self.update_starts(optimizer)
        weights = self._trained_weights()
        self._evidence.note_structure(backward.graph, weights)
        # An update that fires no hook shows only here.
        reached = backward.graph.parameters
        others = {key: reached[key] for key in reached if key not in weights or not self._has_updated}
        if others and self._evidence.wants_weights and self._is_first_pass:
            self._evidence.compare(others, self.step - 1)
        self._evidence.send_later()

    def update_starts(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._begun and self.script.early_steps.are_wanted:
            self._begun.add(id(optimizer))
            self._evidence.begin(trained_weights(weights_of(optimizer)), self.step)

    def update_ended(self, optimizer: Optimizer, skipped: bool) -> None:
        self._has_updated = True
        is_overdue = time.monotonic() > self._checked_at + _CHECK_EVERY_S and not self.script.only_losses
        if is_overdue or self.step >= self.next_needed_step():
            weights = trained_weights(weights_of(optimizer))
            self._evidence.note_update(optimizer)
            self._evidence.look_at_gradients(weights, self.step)
            self._look_at_weights(weights, self.step)

    def update_without_a_pass(self, optimizer: Optimizer) -> None:
        self._idle_updates += 1
        if self._idle_updates < _LEAST_IDLE_UPDATES or not self._evidence.wants_weights:
            return
        if self._idle_updates >= self._idle_check or can_change_weights(optimizer):
            self._idle_check = self._idle_updates * 5 // 4
            self._evidence.update_without_a_pass(trained_weights(weights_of(optimizer)), self._idle_updates)
            self._evidence.send_later()

    def training_ended(self, device_is_idle: bool) -> None:
        if device_is_idle:
            weights = self._trained_weights()
            self._evidence.check_finite(weights, self.step - 1)
            if weights and self._evidence.wants_weights:
                self._evidence.compare(weights, self.step - 1)
            self.wait_for_reads()
            self.recording.open_account().nan_weights = bool(self._evidence.not_finite)
        if not self.script.only_losses:
            self._evidence.send(final=True)

    def _trained_weights(self) -> dict[int, Tensor]:
        return trained_weights(self.script.optimizers.weights())

    def _look_at_weights(self, weights: dict[int, Tensor], steps: int) -> None:
        if self._evidence.wants_weights:
            self._evidence.compare(weights, steps)
        now = time.monotonic()
        if steps >= self._check_step or now > self._checked_at + _CHECK_EVERY_S:
            # Gradients that die in the last eighth of a short run can therefore be missed.
            self._check_step = steps + max(steps // 8, 4)
            self._checked_at = now
            self._evidence.check_finite(weights, steps)
        self._evidence.send_later()
