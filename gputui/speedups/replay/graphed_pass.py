"""The graphs of one call's forward and backward pass.

The script only gets copies of their outputs and gradients, as each replay overwrites the graphs' memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gputui.capture.graphs import GraphPool
from gputui.speedups.check.comparison import Results
from gputui.speedups.check.rehearsal import Pass, Rehearsal, Used, backward
from gputui.speedups.check.values import Flat, Unsupported, rebuild
from gputui.speedups.replay.feeding import Feeder, empty
from gputui.torch_private import speedups as private
from gputui.torch_tools import modules
from gputui.torch_tools.graph import Graph
from gputui.torch_tools.own_work import Echo, own_work

Gradients = Sequence["Tensor | None"]


class Lane:
    """A pool, which holds the activations of one call from its forward pass until its backward pass."""

    def __init__(self, pool: GraphPool) -> None:
        self.pool = pool
        self.holder: Callable[[], object] = lambda: None
        """A weak reference to the call that it holds."""

    @property
    def is_free(self) -> bool:
        return self.holder() is None


class GraphOwner(Protocol):
    @property
    def uses(self) -> list[Used]:
        """The backward passes to capture."""

    def surprised(self, used: Used | None) -> None:
        """Is told of a backward pass with no graph: its use, or None if no graph could do it."""


class _BackwardGraph(NamedTuple):
    graph: Any
    output_gradients: dict[int, Tensor]
    """By the output's place."""
    gradients: list[tuple[list[int], list[Tensor]]]
    """For each type: the places of some sources, and their gradients."""


class GraphedPass:
    def __init__(
        self,
        rehearsal: Rehearsal,
        plain: Pass,
        captured: Pass,
        feeder: Feeder,
        lane: Lane,
        owner: GraphOwner,
        reference: Results,
    ) -> None:
        """`captured` is `plain`, or a leaner form of it."""
        self.watch, self.lane, self.uses = rehearsal.watch, lane, list(owner.uses)
        self.plain, self.device, self.owner = plain, rehearsal.device, owner
        self.replays = 0
        self.cost_s = 0.0
        self.draws = rehearsal.has_drawn
        norms = [module for module in self.watch.modules if isinstance(module, private.RunningStatistics)]
        only_written = {id(buffer) for norm in norms for buffer in modules.own_buffers(norm)}
        self.changed = [tensor for tensor in self.watch.tensors if id(tensor) in reference.changed]
        self.changed_and_read = [tensor for tensor in self.changed if id(tensor) not in only_written]
        self._feeder = feeder
        self.echoes: list[Echo] = []
        with rehearsal.leaving_no_trace(), rehearsal.stand_ins() as stand_ins:
            self._capture(rehearsal, captured, stand_ins)

    def result(self, made: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        return rebuild(self._layout, self._with_those_passed_on(made, tensors))

    def rehearse(self, rehearsal: Rehearsal, used: Used) -> Results:
        tensors = rehearsal.inputs.tensors
        with rehearsal.leaving_no_trace(), torch.no_grad():
            outputs = self._with_those_passed_on(self.forward(tensors), tensors)
            found: dict[int, Tensor | None] = {}
            if any(used):
                given = rehearsal.output_gradients(outputs, used)
                gradients = self.backward(used, [given[place] for place in self.made], self.excess(tensors))
                found = dict(zip(map(id, self.sources(tensors)), gradients))
            sources = (*rehearsal.weights, *tensors)
            return rehearsal.results(
                Flat(self._layout, outputs), [found.get(id(source)) for source in sources]
            )

    def sources(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """All that can get a gradient from it."""
        return [*self.weights, *[tensors[place] for place in self._input_places]]

    def excess(self, tensors: Sequence[Tensor]) -> int:
        return self._feeder.excess(tensors)

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        feeder, excess = self._feeder, self._feeder.excess(tensors)
        feeder.fill(self._inputs, tensors)
        self._forward.replay()
        return [feeder.trimmed(place, output, excess).clone() for place, output in self.made.items()]

    def backward(self, used: Used, given: Gradients, excess: int) -> list[Tensor | None]:
        captured = self._backwards[used]
        for place, gradient in zip(self.made, given):
            if gradient is not None:
                own = captured.output_gradients[place]
                self._feeder.trimmed(place, own.zero_() if excess and own.dim() else own, excess).copy_(
                    gradient
                )
        captured.graph.replay()
        gradients: list[Tensor | None] = [None] * (len(self.weights) + len(self._input_places))
        for places, values in captured.gradients:
            for place, copy in zip(places, private.multiply_all(values, 1)):  # One kernel copies them all.
                gradients[place] = copy
        return gradients

    def used_by(self, given: Gradients) -> Used:
        places = {place for place, gradient in zip(self.made, given) if gradient is not None}
        return tuple([place in places for place in range(len(self.made) + len(self._passed_on))])

    def _with_those_passed_on(self, made: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        outputs = list(made)
        for place, source in self._passed_on.items():
            outputs.insert(place, tensors[source] if isinstance(source, int) else source)
        return outputs

    # Capturing

    def _capture(self, rehearsal: Rehearsal, captured: Pass, stand_ins: list[Tensor]) -> None:
        pool, tensors = self.lane.pool, rehearsal.inputs.tensors

        def forward() -> tuple[list[Tensor], Flat]:
            inputs = self._feeder.allocate(tensors)
            for own, given in zip(inputs, tensors):
                own.requires_grad_(given.requires_grad and torch.is_grad_enabled())
            return inputs, self._feeder.run(captured, inputs)

        own_work.echoes = self.echoes
        try:
            self._forward, (inputs, outputs) = pool.capture(forward)
        finally:
            own_work.echoes = None
        known: dict[int, Tensor | int] = {id(tensor): tensor for tensor in self.watch.tensors}
        known.update(zip(map(id, stand_ins), rehearsal.weights))
        known.update({id(own): place for place, own in enumerate(inputs)})
        self._layout = outputs.layout
        self._passed_on = {
            place: known[id(output)] for place, output in enumerate(outputs.tensors) if id(output) in known
        }
        """The outputs that are one of the module's own tensors, or the input at some place."""
        made = {place: output for place, output in enumerate(outputs.tensors) if place not in self._passed_on}
        if any(output.device != self.device for output in made.values()):
            raise Unsupported("it returns a tensor on the host")
        if strange := [value for value in outputs.opaque if not isinstance(value, (type, torch.nn.Module))]:
            raise Unsupported(f"it returns a {type(strange[0]).__name__}, which cannot be copied")
        if _share_memory(made.values(), [*inputs, *self.watch.tensors]):
            raise Unsupported("one of its outputs is a view of another tensor that the script has")
        reached = Graph(made.values()).leaves
        self.weights = [weight for weight, own in zip(rehearsal.weights, stand_ins) if id(own) in reached]
        self._input_places = [place for place, own in enumerate(inputs) if id(own) in reached]
        self.constant_outputs = [
            index for index, output in enumerate(made.values()) if not output.requires_grad
        ]
        self.is_differentiable = len(self.constant_outputs) < len(made)
        leaves = [own for own in (*stand_ins, *inputs) if id(own) in reached]
        self._backwards = {
            used: self._capture_backward(made, leaves, used, is_last=used == self.uses[-1])
            for used in self.uses
        }
        self._inputs = [pool.lend(own) if own.device == self.device else own for own in inputs]
        self.made = {place: pool.lend(output) for place, output in made.items()}
        """The outputs that the graph computes, by place."""

    def _capture_backward(
        self, made: dict[int, Tensor], leaves: list[Tensor], used: Used, *, is_last: bool
    ) -> _BackwardGraph:
        pool = self.lane.pool

        def run() -> dict[int, Tensor]:
            given = {place: empty(output.shape, output) for place, output in made.items() if used[place]}
            backward([made[place] for place in given], list(given.values()), keep_graph=not is_last)
            return given

        graph, given = pool.capture(run)
        by_type: defaultdict[torch.dtype, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
        for place, leaf in enumerate(leaves):
            gradient, leaf.grad = leaf.grad, None
            if gradient is not None:
                if gradient.is_sparse:
                    raise Unsupported("it has sparse gradients")
                by_type[gradient.dtype][0].append(place)
                by_type[gradient.dtype][1].append(pool.lend(gradient))
            elif place < len(self.weights) and private.has_hooks(self.weights[place]):
                raise Unsupported("a weight that it leaves without a gradient has a hook")
        return _BackwardGraph(
            graph, {place: pool.lend(own) for place, own in given.items()}, list(by_type.values())
        )


def _share_memory(outputs: Iterable[Tensor], others: Iterable[Tensor]) -> bool:
    """Copies would not, and a script may count on it. The chunks of one tensor do not overlap."""
    room_bytes = {tensor.untyped_storage().data_ptr(): 0 for tensor in others}
    for output in filter(torch.numel, outputs):
        storage = output.untyped_storage()
        left_bytes = room_bytes.get(storage.data_ptr(), max(storage.nbytes(), output.nbytes))
        room_bytes[storage.data_ptr()] = left_bytes - output.nbytes
    return min(room_bytes.values(), default=0) < 0
