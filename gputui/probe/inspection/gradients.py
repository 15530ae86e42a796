"""Gradients that are carried from one update into the next.

Their values are compared, since a tensor's version does not move under `grad.data.zero_()`.
"""

from __future__ import annotations

from collections import Counter
from functools import partial

from gputui.probe import summaries
from gputui.probe.graph import Graph
from gputui.probe.inspection.later import Later, Numbers
from gputui.probe.inspection.mistakes import Mistakes, listed
from gputui.probe.modules import Models
from gputui.protocol import frames

_UPDATES_IN_A_ROW = 2


class StaleGradients:
    def __init__(self, mistakes: Mistakes, later: Later) -> None:
        self._mistakes, self._later = mistakes, later
        self._left: dict[int, float] = {}
        """By each weight's id: the size of its gradient after its last update, until a pass meets it."""
        self._carried: set[int] = set()
        """The weights whose old gradient every pass since their last update has added to."""
        self._streaks: Counter[int] = Counter()
        self._line: frames.Frame | None = None

    def before_pass(self, graph: Graph) -> None:
        gradients = {key: leaf.grad for key, leaf in graph.leaves.items() if leaf.grad is not None}
        use = partial(self._met, list(graph.leaves), frames.current_users())
        self._later.read(summaries.largest(gradients), use)

    def updated(self, weights: list[int], sizes: Numbers) -> None:
        """Takes the sizes of the gradients after an update of the weights that have these ids."""
        for key in weights:
            self._streaks[key] = self._streaks[key] + 1 if key in self._carried else 0
            self._carried.discard(key)
        self._left.update(sizes)
        stale = [key for key in weights if self._streaks[key] >= _UPDATES_IN_A_ROW]
        if stale and "grads_not_cleared" not in self._mistakes.found:
            names = [] if len(stale) == len(sizes) else list(filter(None, map(Models().name, stale)))
            self._mistakes.add("grads_not_cleared", self._line, listed(names) or None)

    def _met(self, weights: list[int], line: frames.Frame | None, sizes: Numbers) -> None:
        for key in weights:
            size, left = sizes.get(key, 0.0), self._left.pop(key, None)
            if size == 0:
                self._carried.discard(key)
            elif repr(size) == repr(left):  # By repr, so that NaN equals NaN.
                self._carried.add(key)
                self._line = line
