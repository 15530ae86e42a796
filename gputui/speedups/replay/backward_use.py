"""Learns from a script's real backward passes which outputs of a call they give a gradient."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor

from gputui.speedups.check.rehearsal import Used
from gputui.torch_private import speedups as private
from gputui.torch_tools.graph import Graph
from gputui.torch_tools.patching import HookedCall

_MARKS = "gputui_outputs"
_PASSES_LOOKED_AT = 8


class BackwardUse:
    """For one kind of call."""

    def __init__(self) -> None:
        self.uses: list[Used] = []
        self.obstacle: str | None = None
        """What the script does that a captured backward pass cannot."""

    def add(self, used: Used) -> None:
        if used not in self.uses:
            self.uses.append(used)


class _MarkedCall:
    def __init__(self, use: BackwardUse, outputs: int, last_node: int) -> None:
        self.use, self.outputs, self.last_node = use, outputs, last_node
        self.passes = 0


class _Mark(NamedTuple):
    call: _MarkedCall
    place: int
    result: int
    """Which of its node's results the output is."""


class BackwardWatch:
    """The marks are kept in the autograd graph, so that nothing here keeps that alive."""

    def __init__(self) -> None:
        self._passes_left = 0

    def mark(self, use: BackwardUse, outputs: list[Tensor], first_node: int) -> None:
        """Call it as a call ends. `first_node` is the number that the first node it made has."""
        call = _MarkedCall(use, len(outputs), private.next_node_number())
        for place, output in enumerate(outputs):
            if output.grad_fn is not None and private.node_number(output.grad_fn) >= first_node:
                metadata: Any = output.grad_fn.metadata
                metadata.setdefault(_MARKS, []).append(_Mark(call, place, output.output_nr))
        self._passes_left = _PASSES_LOOKED_AT

    def pass_starts(self, backward: HookedCall) -> None:
        if not self._passes_left:
            return
        self._passes_left -= 1
        roots = [root for root in backward.arguments[0] if isinstance(root, Tensor)]
        edges = [(None, root.grad_fn, root.output_nr) for root in roots]
        edges += [(node, *edge) for node in Graph(roots).inputs for edge in node.next_functions]
        places: defaultdict[_MarkedCall, set[int]] = defaultdict(set)
        for consumer, source, result in edges:
            for mark in _marks(source, result):
                # The call's own loss also takes its logits.
                if consumer is None or private.node_number(consumer) >= mark.call.last_node:
                    places[mark.call].add(mark.place)
        for call, used in places.items():
            call.use.add(tuple(place in used for place in range(call.outputs)))
            call.passes += 1
            if backward.argument(3, "create_graph"):
                call.use.obstacle = "the script takes gradients of its gradients"
            elif call.passes > 1:
                call.use.obstacle = "the script runs several backward passes through one call"
        for wanted in backward.argument(4, "inputs") or ():
            for mark in _marks(wanted.grad_fn, wanted.output_nr) if isinstance(wanted, Tensor) else ():
                if mark.place not in places[mark.call] or len(places[mark.call]) > 1:
                    mark.call.use.obstacle = "the script takes the gradient of one of its outputs by another"


def _marks(node: Any, result: int) -> list[_Mark]:
    return [] if node is None else [mark for mark in node.metadata.get(_MARKS, ()) if mark.result == result]
