"""Adding up the tokens, samples and FLOPs of the passes of an update."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from gputui.probe.observers.flops.calls import Model, ModelCall
from gputui.probe.observers.flops.formulas import Flops, Uncountable
from gputui.probe.observers.flops.plans import PassCount, Shapes, Size, samples_of, shapes_of
from gputui.probe.observers.flops.scaling import TOLERANCE, Estimate, Scaling, scaled

_MOST_REPEATS = 2
"""A model that is called more often outside the graph is being evaluated, or is acting."""
_MOST_OBSERVATIONS = 3
_FEW_MISSES, _MOST_MISSES = 3, 0.05
"""How many passes, or what share of them, may go without a figure before the mean would be skewed."""


class SeenPass(NamedTuple):
    plan: PassCount
    calls: list[ModelCall]
    """Those with gradients on."""
    used: list[ModelCall]
    """Those that the loss depends on."""
    beside: list[ModelCall] | None
    """Those outside the graph that are a part of the training. None if that is unclear."""
    size: Size
    shapes: Shapes
    scaling: Scaling | None
    """None if no readings stand for its FLOPs."""
    was_read: bool
    trains: bool
    repeats_a_batch: bool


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


class _Observed:
    """Work outside the graph, which is scaled from the latest time that it was observed."""

    def __init__(self, flops: Flops, size: Size, shapes: Shapes) -> None:
        self.flops, self.size, self.shapes = flops, size, shapes
        self.times, self.is_checked = 1, False
        self.error = 0.0
        """How many FLOPs scaling was off by, at the latest check."""

    def again(self, flops: Flops, size: Size, shapes: Shapes) -> None:
        self.error = abs(size.scale(self.flops, self.size) - flops.total)
        self.times += 1
        self.is_checked |= self.times >= _MOST_OBSERVATIONS or (self._differs(shapes) and not self.error)
        self.flops, self.size, self.shapes = flops, size, shapes

    def wants_check(self, shapes: Shapes) -> bool:
        return not self.is_checked and self._differs(shapes)

    def _differs(self, shapes: Shapes) -> bool:
        return [one[1:] for one in shapes] != [one[1:] for one in self.shapes]


class Tally:
    def __init__(self) -> None:
        self.wanted: set[tuple[Model, bool]] = set()
        """The calls that have to be observed before their FLOPs are known, or to check them."""
        self._observed: dict[Hashable, _Observed] = {}
        self._passes = self._misses = 0
        self._error = 0.0

    def note(self, calls: list[ModelCall]) -> None:
        for call in calls:
            if call.observed is not None:
                self._keep((call.model, call.has_grad), call.observed, _size(call), shapes_of([call]))
                self.wanted.discard((call.model, call.has_grad))

    def flops(self, seen: SeenPass) -> float | None:
        """The FLOPs of a pass.

        None while a call has not been observed. Raises Uncountable if they can never be known.
        """
        plan, used, beside = seen.plan, seen.used, seen.beside
        for reason in (plan.uncountable, *(call.uncountable for call in (*used, *(beside or ())))):
            if reason:
                raise Uncountable(reason)
        if beside is None or (graph := self._of_the_graph(seen)) is None:
            return None
        self._error = 0
        hidden, outside = self._hidden(seen, graph), self._forward(beside)
        if hidden is None or outside is None:
            return None
        compiled = sum(call.compiled.forward + call.compiled.backward for call in used if call.compiled)
        total: float = sum(graph) + hidden + outside + compiled
        if self._error > TOLERANCE * total:
            raise Uncountable("work without gradients that does not follow the size of its input")
        return total

    def _of_the_graph(self, seen: SeenPass) -> Estimate | None:
        estimate = seen.scaling.estimate(seen.size, seen.shapes) if seen.scaling else None
        if seen.was_read:
            return scaled(seen.plan, seen.size)
        self._passes += 1
        self._misses += estimate is None
        if self._misses > max(_FEW_MISSES, _MOST_MISSES * self._passes):
            raise Uncountable("too many steps that differ in their work")
        return estimate

    def _hidden(self, seen: SeenPass, graph: Estimate) -> float | None:
        """The forward work of frozen layers before the first trained one, which leave no node.

        It is kept apart from the graph's, which changes where a model skips layers at random.
        """
        plan, eager = seen.plan, [call for call in seen.used if not call.compiled]
        if all(call.model.matrices <= plan.leaves for call in eager):
            return 0
        key = frozenset(call.model for call in eager), plan.frozen
        observed = [call.observed for call in eager if call.observed is not None]
        if len(observed) == len(eager) and seen.was_read:
            layers = sum(one.layers for one in observed) - plan.forward.layers
            attention = sum(one.attention for one in observed) - plan.forward.attention
            flops = Flops(layers, attention) if layers + attention > 0 else Flops()
            self._keep(key, flops, seen.size, seen.shapes)
            self._error += self._take_error(key)
            return float(flops.total)
        if known := self._observed.get(key):
            if known.flops.total > TOLERANCE * sum(graph) and known.wants_check(seen.shapes):
                self.wanted.update((call.model, call.has_grad) for call in eager)
            return max(seen.size.scale(known.flops, known.size), 0)
        whole = self._forward(eager)
        return None if whole is None else max(whole - graph.forward, 0)

    def _forward(self, calls: list[ModelCall]) -> float | None:
        total, is_known = 0.0, True
        for call in calls:
            key = call.model, call.has_grad
            if call.compiled:
                total += call.compiled.forward
            elif call.observed is not None:
                total += call.observed.total
                self._error += self._take_error(key)
            elif known := self._observed.get(key):
                total += _size(call).scale(known.flops, known.size)
                if known.wants_check(shapes_of([call])):
                    self.wanted.add(key)
            else:
                self.wanted.add(key)
                is_known = False
        return total if is_known else None

    def _keep(self, key: Hashable, flops: Flops, size: Size, shapes: Shapes) -> None:
        if key in self._observed:
            self._observed[key].again(flops, size, shapes)
        else:
            self._observed[key] = _Observed(flops, size, shapes)

    def _take_error(self, key: Hashable) -> float:
        error, self._observed[key].error = self._observed[key].error, 0
        return error


def tokens_in(passes: list[SeenPass]) -> float | None:
    if any(one.repeats_a_batch for one in passes):
        return None
    return sum(one.plan.tokens(one.calls) or 0 for one in passes) or None


def samples_in(passes: list[SeenPass], *, alone: bool) -> float | None:
    """A GAN shows its discriminator real and made-up samples, in one pass or in two."""
    passes = [one for one in passes if one.used]
    counts = [samples_of(one.used, most_repeats=1 if alone else 3) for one in passes]
    if len(passes) > 1 and (not alone or any(one.repeats_a_batch or one.plan.is_a_part for one in passes)):
        return None
    return None if None in counts else sum(filter(None, counts)) or None


def _size(call: ModelCall) -> Size:
    return Size.of([call], call.lookups[0].table if call.lookups else None)
