"""Says which steps are the first few of a new model. Observers may spend much more time on those."""

from __future__ import annotations

from collections import Counter

from torch.optim import Optimizer

from gputui.probe.core.script.optimizers import Optimizers

_UPDATES = 3
"""They end when each optimizer has made so many updates."""
_MOST_STEPS = 20
"""An optimizer that takes its turns rarely, or never, is waited for so long."""
_PASSES_IN_A_STEP = 8
_MOST_MODELS = 10
"""A script that keeps making optimizers has early steps so many times."""


class EarlySteps:
    def __init__(self, optimizers: Optimizers) -> None:
        self.are_on = False
        self.are_due = True
        """Whether they begin with the next backward pass."""
        self._optimizers = optimizers
        self._models_left = _MOST_MODELS
        self._updates: Counter[int] = Counter()
        """By each optimizer's id."""
        self._last_step = self._step_of_the_last_pass = self._passes_in_the_step = 0

    @property
    def are_wanted(self) -> bool:
        return self.are_on or self.are_due

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self._updates.pop(id(optimizer), None)
        self.are_due = self._models_left > 0

    def updated(self, optimizer: Optimizer) -> None:
        self._updates[id(optimizer)] += 1

    def begin(self, step: int) -> None:
        self.are_due = False
        self.are_on = True
        self._models_left -= 1
        self._last_step = step + (_MOST_STEPS if self._optimizers.alive else _UPDATES) - 1

    def are_over(self, step: int) -> bool:
        alive = list(self._optimizers.alive)
        return step > self._last_step or bool(alive and all(self._updates[key] >= _UPDATES for key in alive))

    def takes_pass(self, step: int) -> bool:
        """Counts a pass. Of a long accumulation, only the first few are early ones."""
        if step != self._step_of_the_last_pass:
            self._step_of_the_last_pass = step
            self._passes_in_the_step = 0
        self._passes_in_the_step += 1
        return self._passes_in_the_step <= _PASSES_IN_A_STEP

    def turn_off(self) -> None:
        self.are_on = self.are_due = False
        self._models_left = 0
