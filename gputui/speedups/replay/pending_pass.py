"""Replays a call, as an autograd function of its inputs and the weights.

So accumulation, hooks, DDP and `autograd.grad` work as ever. A backward pass that no graph can do runs
plainly.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gputui.speedups.check.random_state import device_generator
from gputui.speedups.check.rehearsal import backward, stand_in_for
from gputui.speedups.replay.graphed_pass import Gradients, GraphedPass
from gputui.torch_private import speedups as private
from gputui.torch_tools.own_work import own_work


def replay(graphed: GraphedPass, tensors: list[Tensor]) -> Any:
    """Gives what the module's call would."""
    graphed.replays += 1
    own_work.count += 1
    for echo in graphed.echoes:
        echo()
    if not graphed.is_differentiable:
        # Copying an input with its history would chain that to the graph's own tensor for good.
        plain = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
        return graphed.result(graphed.forward(plain), tensors)
    pending = _PendingPass(graphed, tensors)
    outputs = _replay(pending, *graphed.sources(tensors))
    graphed.lane.holder = weakref.ref(pending)
    return graphed.result(outputs, tensors)


class _PendingPass:
    """A replayed call whose backward pass is still to come. It lives as long as its autograd node."""

    def __init__(self, graphed: GraphedPass, tensors: list[Tensor]) -> None:
        self.call: tuple[GraphedPass, list[Tensor]] | None = graphed, tensors
        """Dropped with the backward pass, or the script's last loss would keep the graphs' memory."""
        kind = graphed.device.type
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._random_state = device_generator(graphed.device).get_state() if graphed.draws else None
        self._earlier_values = [tensor.detach().clone() for tensor in graphed.changed_and_read]

    def backward(self, given: Gradients) -> Gradients:
        if self.call is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True."
            )
        graphed, tensors = self.call
        if not private.keeps_the_graph():
            self.call = None
        used = graphed.used_by(given)
        is_usual = graphed.lane.holder() is self and not torch.is_grad_enabled()
        if is_usual:
            graphed.lane.holder = lambda: None
        if not any(used):
            return [None] * len(graphed.sources(tensors))
        if is_usual and used in graphed.uses and graphed.watch.has_the_same_addresses():
            return graphed.backward(used, given, graphed.excess(tensors))
        graphed.owner.surprised(used if is_usual else None)
        return self._without_the_graph(graphed, tensors, given)

    def _without_the_graph(self, graphed: GraphedPass, tensors: list[Tensor], given: Gradients) -> Gradients:
        """Runs the forward pass again as it was, for a second backward pass or a gradient of a gradient."""
        is_differentiated = torch.is_grad_enabled()
        sources = graphed.sources(tensors)
        with own_work.extra_pass(), torch.enable_grad(), self._as_at_the_call(graphed):
            stand_ins = {
                id(tensor): stand_in_for(tensor)
                for tensor in (*graphed.watch.tensors, *tensors)
                if tensor.requires_grad
            }
            for source in sources:
                is_joined = is_differentiated and source.requires_grad
                stand_ins[id(source)] = (
                    source.view_as(source) if is_joined else stand_in_for(source).requires_grad_()
                )
            own = [stand_ins[id(source)] for source in sources]
            with graphed.watch.slots.replaced(stand_ins, as_remembered=True):
                with torch.autocast(graphed.device.type, *self._autocast, cache_enabled=False):
                    outputs = graphed.plain([stand_ins.get(id(tensor), tensor) for tensor in tensors]).tensors
                made = [outputs[place] for place in graphed.made]
                if not is_differentiated:
                    backward(made, given)
                    return [leaf.grad for leaf in own]
            pairs = [(output, gradient) for output, gradient in zip(made, given) if gradient is not None]
            return private.differentiable_gradients(
                [pair[0] for pair in pairs], [pair[1] for pair in pairs], own
            )

    @contextmanager
    def _as_at_the_call(self, graphed: GraphedPass) -> Iterator[None]:
        generator = device_generator(graphed.device)
        random_state, values = generator.get_state(), [tensor.detach().clone() for tensor in graphed.changed]
        if self._random_state is not None:
            generator.set_state(self._random_state)
        for tensor, earlier in zip(graphed.changed_and_read, self._earlier_values):
            tensor.data.copy_(earlier)
        try:
            yield
        finally:
            generator.set_state(random_state)
            for tensor, latest in zip(graphed.changed, values):
                tensor.data.copy_(latest)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pending: _PendingPass, *sources: Tensor) -> tuple[Tensor, ...]:
        assert pending.call
        graphed, tensors = pending.call
        outputs = graphed.forward(tensors)
        context.pending = pending
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*[outputs[index] for index in graphed.constant_outputs])
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *context.pending.backward(given)


_replay: Callable[..., Sequence[Tensor]] = _Replay.apply
