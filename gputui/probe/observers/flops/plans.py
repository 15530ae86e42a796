"""What one backward pass and the calls before it amount to, and how that carries over to other sizes."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gputui.probe.observers.flops.calls import ModelCall
from gputui.probe.observers.flops.formulas import Flops, Uncountable
from gputui.probe.observers.flops.nodes import Pass
from gputui.probe.observers.flops.signs import Lookup, token_lookup

Span = tuple[int, int]
"""The numbers of some autograd nodes: the first, and the one after the last."""
Shapes = tuple[tuple[int, ...], ...]

MANY_CALLS = 16


class Size(NamedTuple):
    """How large the inputs of a pass are."""

    values: float = 0
    pairs: float = 0
    """The pairs of values within each sample, which is what attention grows with."""

    @classmethod
    def of(cls, calls: Sequence[ModelCall], table: int | None = None) -> Size:
        """By the ids that they look up in `table`, if there are any, and otherwise by their main inputs."""
        sizes = [(one.ids, call) for call in calls for one in call.lookups if one.table == table]
        sizes = sizes or [(call.size, call) for call in calls]
        return cls(sum(size for size, _ in sizes), sum(size**2 / (call.rows or 1) for size, call in sizes))

    def scale(self, flops: Flops, counted_at: Size) -> float:
        if not (self.values and counted_at.values):
            return float(flops.total)
        layers = flops.layers * self.values / counted_at.values
        return float(layers + flops.attention * self.pairs / counted_at.pairs)


class PassCount:
    """The count of one pass. It stands for all those that make the same calls."""

    def __init__(self, graph: Pass, calls: list[ModelCall], counted: Sequence[Span]) -> None:
        """`calls` have gradients on. `counted` are the nodes whose forward work an earlier pass has had."""
        self.forward = self.backward = Flops()
        """Of the nodes that no compiled graph has made."""
        self.uncountable: str | None = None
        self.leaves = set(graph.graph.leaves)
        numbers = sorted(node._sequence_nr() for node in graph.nodes)
        reached = [
            index - len(calls)
            for index, call in enumerate(calls)
            if bisect_left(numbers, call.first_node) < bisect_left(numbers, span_of(call)[1])
        ]
        self._used = None if len(reached) == len(calls) else reached
        """The places of the calls that the loss depends on, counted from the end. None is for all."""
        used = self.used(calls)
        self._add(graph, counted, [span_of(call) for call in calls if call.compiled])
        self._tokens = self._find_tokens(graph, self._given_ids(calls)) if calls or not counted else None
        self.table = self._tokens.table if self._tokens else None
        self.size, self.shapes = Size.of(used, self.table), shapes_of(used)
        self.selects = graph.selects()
        self.frozen = sum(model.count_frozen() for model in {call.model for call in used})
        """How many weights of its models are frozen."""
        is_cut_off = len(graph.graph.parameters) < len(self.leaves)
        is_shared = any(_is_within(number, counted) for number in numbers)
        self.is_a_part = (is_cut_off or is_shared) and all(call.continues_a_graph for call in used)
        """Whether it starts from the activations of another pass, as a chunk of a loss does."""

    def used(self, calls: list[ModelCall]) -> list[ModelCall]:
        if self._used is None:
            return calls
        return [calls[place] for place in self._used if -place <= len(calls)]

    def add_nested(self, graph: Pass) -> None:
        """Takes in a pass that runs inside this one, as that of a reentrant checkpoint does."""
        self.leaves |= set(graph.graph.leaves)
        self._add(graph, (), ())

    def tokens(self, calls: list[ModelCall]) -> float | None:
        if self._tokens is None:
            return None
        lookups = [one for call in _without_repeats(self._given_ids(calls)) for one in call.lookups]
        if found := sum(one.ids for one in lookups if one.table == self.table):
            return found
        # The lookup is known only from the graph, as where it lies outside the compiled blocks.
        return Size.of(self.used(calls)).scale(Flops(self._tokens.ids), self.size)

    def _given_ids(self, calls: list[ModelCall]) -> list[ModelCall]:
        """The calls whose ids count. A frozen table that is called by itself makes no node."""
        used = set(self.used(calls))
        return [call for call in calls if call in used or call.first_node == call.end_node]

    def _find_tokens(self, graph: Pass, calls: list[ModelCall]) -> Lookup | None:
        signs = graph.signs()
        for call in calls:
            signs.mixes_positions |= call.model.mixes_positions
            if call.compiled:
                signs.include(call.compiled.signs)
        return token_lookup([one for call in calls for one in call.lookups] or list(graph.lookups()), signs)

    def _add(self, graph: Pass, counted: Sequence[Span], compiled: Sequence[Span]) -> None:
        try:
            for node in graph.nodes:
                number = node._sequence_nr()
                if not _is_within(number, compiled) and (work := graph.work(node)):
                    self.backward = self.backward.plus(work.backward)
                    if not _is_within(number, counted):
                        self.forward = self.forward.plus(work.forward)
        except Uncountable as error:
            self.uncountable = str(error)
        except RuntimeError as error:  # A nested tensor has no shape, for one.
            self.uncountable = str(error).partition("\n")[0]


def shapes_of(calls: Sequence[ModelCall]) -> Shapes:
    """The shapes of all inputs, and of the ids that are looked up, which a decoder may make itself."""
    if len(calls) > MANY_CALLS:
        return (len(calls),), (sum(call.size for call in calls),)
    shapes = [shape for call in calls for shape in call.shapes or (call.shape,) if shape]
    return (*shapes, *(one.shape for call in calls for one in call.lookups[:4] if _is_batched(one, call)))


def outline_of(calls: Sequence[ModelCall], first_axis: int) -> list[tuple[int, ...]]:
    """What shows that two passes differ in size. A model that skips layers makes fewer nodes."""
    few = calls[:MANY_CALLS]
    nodes = tuple(end - first for first, end in map(span_of, few))
    return [(len(calls), *nodes), *(shape[first_axis:] for shape in shapes_of(few))]


def _is_batched(lookup: Lookup, call: ModelCall) -> bool:
    """Positions are looked up once for the whole batch."""
    return len(lookup.shape) > 1 and (lookup.shape[0] > 1 or call.shape[:1] == (1,))


def have_same_inputs(calls: Sequence[ModelCall], others: Sequence[ModelCall]) -> bool:
    ours, theirs = ([one for call in group for one in call.inputs] for group in (calls, others))
    return bool(ours) and len(ours) == len(theirs) and all(a.is_same(b) for a, b in zip(ours, theirs))


def _without_repeats(calls: list[ModelCall]) -> list[ModelCall]:
    """Drops a model's later calls on the very same batch, as for two draws of its dropout."""
    if not 1 < len(calls) <= MANY_CALLS:
        return calls
    kept: list[ModelCall] = []
    for call in calls:
        if not any(one.model is call.model and have_same_inputs([one], [call]) for one in kept):
            kept.append(call)
    return kept


def span_of(call: ModelCall) -> Span:
    return call.first_node, call.first_node if call.end_node is None else call.end_node


def _is_within(number: int, spans: Sequence[Span]) -> bool:
    return any(first <= number < end for first, end in spans)


def samples_of(used: list[ModelCall], most_repeats: int) -> int | None:
    """The samples of a pass, if all of its calls agree. A model that is called again may see them again."""
    rows = {call.rows for call in used}
    if used and used[0].compiled:  # After a graph break, the inputs are activations of any shape.
        rows = {used[0].rows}
    elif batch := next((call.rows for call in used if call.batch), None):
        # The layers around a sequence-first one, if they are called one by one, take sequences first too.
        rows = {batch if batch in call.shape[:2] else call.rows for call in used}
    repeats = Counter(call.model for call in used if call.model.weights)
    return rows.pop() if len(rows) == 1 and max(repeats.values(), default=1) <= most_repeats else None
