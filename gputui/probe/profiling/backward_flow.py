"""The gradients that pass between the nodes of one backward pass, to find the first that is not finite."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from gputui.probe import summaries
from gputui.probe.graph import Graph, Node, leaf_of
from gputui.probe.profiling.dataflow import Extremes


class BackwardFlow:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._arrived: dict[Node, list[tuple[Node, Extremes]]] = {}
        """For each node, the gradients that it was given and the nodes that gave them, in their order."""
        self._hooks = [
            node.register_hook(partial(self._ran, node))
            for node, inputs in graph.inputs.items()
            if any(inputs)
        ]

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def first_bad_node(self) -> tuple[Node, float] | None:
        """The node that first gave a NaN or inf which reached a weight, and which of the two it gave."""
        at_leaves = [
            one for node, given in self._arrived.items() if leaf_of(node) is not None for one in given
        ]
        if summaries.all_finite(value for _, extremes in at_leaves for value in extremes.values):
            return None
        found, given = None, at_leaves
        while bad := [(node, worst) for node, extremes in given if (worst := extremes.worst)]:
            found = min(bad, key=lambda one: not math.isnan(one[1]))
            given = self._arrived.get(found[0], [])
        return found

    def _ran(self, node: Node, gradients: Any, _: Any) -> None:
        for target, gradient in zip(self.graph.inputs[node], gradients):
            if target is not None and Extremes.can_measure(gradient):
                self._arrived.setdefault(target, []).append((node, Extremes(gradient)))
