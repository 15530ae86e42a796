"""The size of a pass's inputs, and how many tokens and samples an update has been given."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gputui.probe.observers.flops import autograd_graph
from gputui.probe.observers.flops.calls import ModelCall
from gputui.probe.observers.flops.cost_model import InputSize
from gputui.probe.observers.flops.formulas import Lookup, Shape
from gputui.torch_tools.graph import Graph

MANY_CALLS = 16
"""A pass with more, such as an episode's, is described by their totals."""


class PassStructure:
    """What the graph of one pass shows of its calls. It stands for all passes that make the same ones."""

    def __init__(self, graph: Graph, calls: list[ModelCall], earlier_nodes: Sequence[range]) -> None:
        """`calls` have gradients on. `earlier_nodes` are those of the calls of the step's earlier passes."""
        numbers = sorted(autograd_graph.numbered_nodes(graph).values())
        self._unused = {
            index - len(calls)
            for index, call in enumerate(calls)
            if bisect_left(numbers, call.nodes.start) == bisect_left(numbers, call.nodes.stop)
        }
        """The places of the calls that have no node in the graph, counted from the end."""
        used = self.used(calls)
        self.leaves = set(graph.leaves)
        self.frozen = {model: model.count_frozen_matrices() for model in {call.model for call in used}}
        is_cut_off = len(graph.parameters) < len(graph.leaves)
        is_shared = any(number in nodes for nodes in earlier_nodes for number in numbers)
        self.is_a_part = (is_cut_off or is_shared) and all(call.continues_a_graph for call in used)
        """Whether it starts from the activations of another pass, as a chunk of a loss does."""
        has_own_batch = bool(calls) or not earlier_nodes
        self._tokens = _token_lookup(graph, self._given_ids(calls)) if has_own_batch else None
        self._values = self.size(used).values

    def used(self, calls: list[ModelCall]) -> list[ModelCall]:
        """The calls that the loss depends on."""
        return [call for index, call in enumerate(calls) if index - len(calls) not in self._unused]

    def size(self, used: Sequence[ModelCall]) -> InputSize:
        return input_size(used, self._tokens.table if self._tokens else None)

    def tokens(self, calls: list[ModelCall]) -> float:
        if self._tokens is None:
            return 0
        lookups = [lookup for call in self._given_ids(calls) for lookup in call.lookups]
        if found := sum(math.prod(lookup.shape) for lookup in lookups if lookup.table == self._tokens.table):
            return found
        # The lookup is known only from the graph, as where it lies outside the compiled blocks.
        return math.prod(self._tokens.shape) * self.size(self.used(calls)).values / self._values

    def _given_ids(self, calls: list[ModelCall]) -> list[ModelCall]:
        """The calls whose ids count. A frozen table that is called by itself makes no node."""
        used = set(self.used(calls))
        return [call for call in calls if call in used or not call.nodes]


class TrainingPass(NamedTuple):
    structure: PassStructure
    calls: list[ModelCall]
    """Those with gradients on."""
    used: list[ModelCall]


def input_size(calls: Sequence[ModelCall], table: int | None = None) -> InputSize:
    """By the ids that the calls look up in `table`, if there are any, and otherwise by their main inputs."""
    lookups = [(lookup.shape, call) for call in calls for lookup in call.lookups if lookup.table == table]
    inputs = lookups or [(call.shape, call) for call in calls if call.shape]
    values = sum(math.prod(shape) for shape, _ in inputs)
    pairs = sum(math.prod(shape) ** 2 / (call.rows or 1) for shape, call in inputs)
    shapes: list[Shape] = [(1, len(calls), values)]
    if len(calls) <= MANY_CALLS:  # A decoder may make its ids itself.
        shapes = [shape for call in calls for shape in call.shapes] + [shape for shape, _ in lookups[:4]]
    return InputSize(tuple(shapes), values or 1, pairs or 1)


def count_tokens(passes: Sequence[TrainingPass]) -> float | None:
    if _repeat_a_batch(passes):
        return None
    return sum(each.structure.tokens(each.calls) for each in passes) or None


def count_samples(passes: Sequence[TrainingPass], *, optimizer_is_alone: bool) -> float | None:
    passes = [each for each in passes if each.used]
    are_parts = any(each.structure.is_a_part for each in passes)
    if len(passes) > 1 and (are_parts or _repeat_a_batch(passes) or not optimizer_is_alone):
        return None
    # A GAN shows its discriminator real and generated samples.
    counts = [_samples(each.used, most_repeats=1 if optimizer_is_alone else 3) for each in passes]
    return None if None in counts else sum(filter(None, counts)) or None


def _repeat_a_batch(passes: Sequence[TrainingPass]) -> bool:
    """That may be one batch seen twice, or a benchmark's one batch in place of several."""
    used = {call for each in passes for call in each.used}
    first_models = {each.used[0].model for each in passes if each.used}
    return any(call.model in first_models and not used.isdisjoint(call.repeats) for call in used)


def _samples(used: list[ModelCall], most_repeats: int) -> int | None:
    """None unless all the calls agree. A model that is called again may see the same samples again."""
    rows = {call.rows for call in used}
    if used[0].compiled:  # After a graph break, the inputs are activations of any shape.
        rows = {used[0].rows}
    elif batch := next((call.rows for call in used if call.batch), None):
        # The layers around a sequence-first one, if they are called one by one, take sequences first too.
        rows = {batch if batch in call.shape[:2] else call.rows for call in used}
    repeats = Counter(call.model for call in used if call.model.weights)
    return rows.pop() if len(rows) == 1 and max(repeats.values(), default=1) <= most_repeats else None


def _token_lookup(graph: Graph, calls: list[ModelCall]) -> Lookup | None:
    """The first lookup of tokens, if any is one. Positions and token types come beside it, or after it.

    Ids are tokens if the model mixes their positions, or predicts one, or has only one table and works on
    each position or on their mean. A recommender's are not.
    """
    lookups = [lookup for call in calls for lookup in call.lookups] or list(autograd_graph.lookups(graph))
    sequences = [lookup for lookup in lookups if len(lookup.shape) >= 2 and lookup.shape[-1] > 1]
    # A vision model looks up all of its positions, once for the whole batch.
    sequences = [lookup for lookup in sequences if lookup.shape != (1, lookup.entries)]
    if not sequences:
        return None
    widest = max(lookup.width for lookup in sequences)
    sequences = [lookup for lookup in sequences if lookup.width == widest]
    first = next((lookup for lookup in sequences if lookup.shape[0] > 1), sequences[0])
    if autograd_graph.mixes_positions(graph) or any(call.mixes_positions for call in calls):
        return first
    scores = autograd_graph.result_shapes(graph, "LogSoftmax")
    scores += [shape for call in calls if call.compiled for shape in call.compiled.scores]
    if any(lookup.entries in (*shape[1:2], shape[-1]) for lookup in sequences for shape in scores):
        return first
    rows = [shape[0] for shape in autograd_graph.result_shapes(graph, "Mm", "Addmm")]
    is_averaged = (first.shape[0], first.width) in autograd_graph.result_shapes(graph, "Mean")
    is_alone = len({lookup.table for lookup in lookups}) == 1
    return first if is_alone and (math.prod(first.shape) in rows or is_averaged) else None
