"""Weights that get gradients, but that no optimizer holds and nothing else changes."""

from __future__ import annotations

from functools import partial
from typing import Any

from gputui.probe import summaries
from gputui.probe.graph import Graph
from gputui.probe.inspection.later import Later, Numbers
from gputui.probe.inspection.mistakes import Mistakes, listed
from gputui.probe.modules import Models
from gputui.probe.steps.optimizers import Optimizers
from gputui.protocol import frames

_STEPS_UNCHANGED = 2


class StrayWeights:
    def __init__(self, mistakes: Mistakes, later: Later, optimizers: Optimizers) -> None:
        self._mistakes, self._later, self._optimizers = mistakes, later, optimizers
        self._reached: set[int] = set()
        """The ids of the tensors that passes have given gradients."""
        self._held: set[int] = set()
        """Those that an optimizer has held."""
        self._since: dict[int, tuple[int, int]] = {}
        """For each of the others: its checksum, and the step since which it has had that."""
        self._has_updated = self._trains_copies = False

    def before_pass(self, graph: Graph, step: int) -> None:
        self._reached.update(graph.leaves)
        self._held.update(map(id, self._optimizers.weights()))
        strays = {key: weight for key, weight in graph.parameters.items() if key not in self._held}
        if strays and self._optimizers.alive:
            self._later.read(
                summaries.checksums(strays), partial(self._compare, step, frames.current_users())
            )

    def after_update(self, weights: dict[int, Any]) -> None:
        self._has_updated = True
        self._held.update(weights)
        if any(key not in self._reached and weight.grad is not None for key, weight in weights.items()):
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
            self._report(unchanged, line)

    def _report(self, strays: list[int], line: frames.Frame | None) -> None:
        models, names = Models(), set()
        for key in strays:
            owner = models.owner(key)
            # A network in eval mode, such as a teacher or a perceptual loss, is not meant to be trained.
            if owner is None or owner.training:
                names.add(models.name(key) or "a parameter outside any module")
        if names:
            self._mistakes.add("not_in_optimizer", line, listed(sorted(names)))
