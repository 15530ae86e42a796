"""The evidence for the `learning` check: whether the weights change, and whether they stay finite.

Until a change has been seen, every step is looked at, so that "no weight changed" holds up to the last one.
"""

from __future__ import annotations

import math
import os
from functools import partial
from typing import Any, get_args

from gputui.probe import summaries
from gputui.probe.graph import Graph
from gputui.probe.inspection.later import Later, Numbers
from gputui.probe.modules import Models
from gputui.probe.watcher import watcher
from gputui.protocol.mistakes import GradientState, Obstacle

_STATES: tuple[GradientState, ...] = get_args(GradientState)
_MOST_ZERO_UPDATES = 50
"""Gradients that are 0 while the weights change, as by decay, are followed for so many updates."""
_SENT_EVERY = 10


class LearningWatch:
    def __init__(self, later: Later) -> None:
        self.has_changed = False
        self.not_finite: dict[int, tuple[str | None, int]] = {}
        """By id, the weights that have turned NaN or inf: the name of each, and the step that showed it."""
        self._later = later
        self._checksums: dict[int, int] = {}
        self._unchanged_steps = self._updates = 0
        self._is_blind = False
        """Whether some weight cannot be read, and so may have changed."""
        self._gradients: GradientState | None = None
        self._began_not_finite: set[int] = set()
        self._trains_its_own = self._has_trainable = self._has_stepped = self._has_a_rate = False
        self._saw_a_graph = self._has_optimizer = False
        self._sent: dict[str, Any] = {}

    @property
    def wants_weights(self) -> bool:
        return not (self.has_changed or self._is_blind)

    @property
    def wants_gradients(self) -> bool:
        stay_zero = self._gradients == "zero" and self._updates < _MOST_ZERO_UPDATES
        return self.wants_weights or stay_zero

    def begin(self, weights: dict[int, Any], step: int) -> None:
        """Takes weights as they are before their first update. A mask among them may hold -inf."""
        if self.wants_weights:
            self.compare(weights, step - 1)
        self._later.read(summaries.largest(weights), self._note_how_they_began)

    def note_structure(self, graph: Graph, weights: dict[int, Any]) -> None:
        self._saw_a_graph = True
        self._has_optimizer = self._has_optimizer or bool(weights)
        self._has_trainable = self._has_trainable or any(one.requires_grad for one in weights.values())
        self._trains_its_own = self._trains_its_own or any(key in weights for key in graph.leaves)

    def note_update(self, optimizer: Any) -> None:
        rates = [group.get("lr") for group in optimizer.param_groups]
        self._has_a_rate = self._has_a_rate or any(
            not isinstance(rate, (int, float)) or rate for rate in rates
        )
        self._has_stepped, self._updates = True, self._updates + 1

    def compare(self, weights: dict[int, Any], steps: int) -> None:
        """Looks for a change in weights that have had so many steps."""
        sums = summaries.checksums(weights)
        if not sums or any(key not in sums and weight.numel() for key, weight in weights.items()):
            self._is_blind = True
        self._later.read(sums, partial(self._compared, steps))

    def check_finite(self, weights: dict[int, Any], step: int) -> None:
        self._later.read(summaries.largest(weights), partial(self._checked, step))

    def note_gradients(self, sizes: Numbers) -> None:
        state: GradientState = "finite" if any(sizes.values()) else "zero" if sizes else "none"
        if not all(map(math.isfinite, sizes.values())):
            state = "not_finite"
        self._gradients = max(state, self._gradients or state, key=_STATES.index)

    def give_up(self) -> None:
        """Takes back that no weight has changed, as later steps will not be looked at."""
        self._is_blind = True
        self.send()

    def send(self, *, final: bool = False) -> None:
        """Sends what is known, if that has changed. A count that only goes up is sent now and then."""
        name, step = next(iter(self.not_finite.values()), (None, None))
        steps = 0 if self.has_changed or not self._would_see_a_change() else self._unchanged_steps
        fields = {
            "changed": self.has_changed,
            "unchanged_steps": steps if final else min(steps - steps % _SENT_EVERY, 10 * _SENT_EVERY),
            "gradients": self._gradients,
            "obstacle": None if self.has_changed else self._obstacle(),
            "zero_rate": self._has_stepped and not (self._has_a_rate or self.has_changed),
            "bad_weight": name,
            "bad_by_step": step,
        }
        if fields != self._sent:
            self._sent = fields
            watcher.send("learning", process=os.getpid(), **fields)

    def _would_see_a_change(self) -> bool:
        """With no optimizer at work, a script may keep its weights in new tensors at each step."""
        return not self._is_blind and (self._has_stepped or self._trains_its_own)

    def _obstacle(self) -> Obstacle | None:
        if not (self._saw_a_graph and self._has_optimizer):
            return None
        if not self._has_stepped:
            return "never_stepped"
        if not self._has_trainable:
            return "frozen"
        return "other_weights" if self._gradients == "none" and not self._trains_its_own else None

    def _compared(self, steps: int, sums: Numbers) -> None:
        if any(self._checksums.setdefault(key, checksum) != checksum for key, checksum in sums.items()):
            self.has_changed = True
        self._unchanged_steps = max(self._unchanged_steps, steps)

    def _note_how_they_began(self, sizes: Numbers) -> None:
        bad = {key for key, size in sizes.items() if not math.isfinite(size)}
        self._began_not_finite |= bad - self.not_finite.keys()

    def _checked(self, step: int, sizes: Numbers) -> None:
        new = []
        for key, size in sizes.items():
            if math.isfinite(size):
                self.not_finite.pop(key, None)  # The script may have gone back to a checkpoint.
            elif key not in self.not_finite and key not in self._began_not_finite:
                new.append(key)
        if new:
            models = Models()
            self.not_finite.update({key: (models.name(key), step) for key in new})
