"""Adding up the tokens, samples and FLOPs of the passes of an update."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from gputui.probe.counting.calls import Model, ModelCall
from gputui.probe.counting.formulas import Flops, Uncountable
from gputui.probe.counting.plans import PassCount, Size

_MOST_REPEATS = 2
"""A model that is called more often outside the graph is being evaluated, or is acting."""


class SeenPass(NamedTuple):
    plan: PassCount
    calls: list[ModelCall]
    """Those with gradients on."""
    used: list[ModelCall]
    """Those that the loss depends on."""
    beside: list[ModelCall] | None
    """Those outside the graph that are a part of the training. None if that is unclear."""
    size: Size
    trains: bool


def without_evaluations(calls: list[ModelCall]) -> list[ModelCall]:
    """Drops the calls of a model in eval mode that is later called in training mode, and all before them."""
    training: set[Model] = set()
    for index in reversed(range(len(calls))):
        call = calls[index]
        if call.is_training and call.has_grad:
            training.add(call.model)
        elif not call.is_training and call.model in training:
            return calls[index + 1 :]
    return calls


def calls_beside(calls: list[ModelCall], used: list[ModelCall], trained: set[int]) -> list[ModelCall] | None:
    """The calls outside a pass's graph that feed it: a frozen backbone, a teacher, or a GAN's generator.

    The model that the pass trains is being evaluated or is acting when it runs outside the graph.
    """
    own, rows = {call.model for call in used}, {call.rows for call in used}
    beside = []
    for call in calls:
        # A compiled graph with no weights, such as the Muon optimizer's, is no model.
        if call.model in own or not call.model.weights or (call.compiled and not call.compiled.forward):
            continue
        is_frozen = call.model.weights.isdisjoint(trained)
        if is_frozen or (call.is_training and call.rows in rows):
            beside.append(call)
    repeats = Counter(call.model for call in beside)
    return beside if max(repeats.values(), default=0) <= _MOST_REPEATS else None


class Tally:
    def __init__(self) -> None:
        self.wanted: set[tuple[Model, bool]] = set()
        """The calls that have to be observed before their FLOPs are known."""
        self._observed: dict[Hashable, tuple[Flops, Size]] = {}

    def note(self, calls: list[ModelCall]) -> None:
        for call in calls:
            if call.observed is not None:
                self._observed[call.model, call.has_grad] = call.observed, _size(call)
                self.wanted.discard((call.model, call.has_grad))

    def flops(self, seen: SeenPass) -> float | None:
        """None while a call has not been observed. Raises Uncountable if they can never be known."""
        plan, used, beside = seen.plan, seen.used, seen.beside
        for reason in (plan.uncountable, *(call.uncountable for call in (*used, *(beside or ())))):
            if reason:
                raise Uncountable(reason)
        if beside is None:
            return None
        forward = seen.size.scale(plan.forward, plan.size)
        eager = [call for call in used if not call.compiled]
        # A frozen layer that comes before the first trained one leaves no node.
        is_partly_frozen = any(not call.model.matrices <= plan.leaves for call in eager)
        in_the_graph, outside = self._forward(eager if is_partly_frozen else []), self._forward(beside)
        if in_the_graph is None or outside is None:
            return None
        compiled = sum(call.compiled.forward + call.compiled.backward for call in used if call.compiled)
        return max(forward, in_the_graph) + seen.size.scale(plan.backward, plan.size) + outside + compiled

    def _forward(self, calls: list[ModelCall]) -> float | None:
        total, is_known = 0.0, True
        for call in calls:
            if call.compiled:
                total += call.compiled.forward
            elif call.observed is not None:
                total += call.observed.total
            elif known := self._observed.get((call.model, call.has_grad)):
                total += _size(call).scale(*known)
            else:
                self.wanted.add((call.model, call.has_grad))
                is_known = False
        return total if is_known else None


def _size(call: ModelCall) -> Size:
    return Size.of([call], call.lookups[0].table if call.lookups else None)
