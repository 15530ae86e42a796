"""What made each tensor of a step, and from what, so that a NaN can be followed back to where it arose.

Each result's lowest and highest value stay on the device. They are read only once something has gone wrong.
"""

from __future__ import annotations

import math
import re
import sys
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter

from gputui.probe.observers.profiling.torch_tool import is_model_code
from gputui.protocol import frames
from gputui.protocol.frames import Frame
from gputui.torch_private import profiling as private
from gputui.torch_private.core import (
    MODULE_CALL,
    is_wrapped_by_torch_func,
    outside_dispatch_modes,
    weight_slots,
)
from gputui.torch_tools import summaries
from gputui.torch_tools.graph import Graph, Node, leaf_of

_MOST_TENSORS = 100_000
_LARGEST_INPUT = 2**26
"""A larger tensor from outside is a whole dataset. Only what is taken from it is measured."""
_LOSS_NAME = re.compile(r"loss|criterion|cross_entropy|kl_div", re.IGNORECASE)
_FILLS = re.compile(r"masked_fill_?|fill_?|full(_like)?|new_full|where|__setitem__|tensor|index_fill_?|pad")


class Site(NamedTuple):
    """Where an operation was called."""

    module: weakref.ref[Module] | None
    """The innermost that was running, apart from a loss."""
    loss_module: weakref.ref[Module] | None
    line: Frame | None


class Extremes:
    """A tensor's lowest and highest value. To ask about them waits for the device."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with outside_dispatch_modes():
            self.values = tensor.detach().aminmax()

    @staticmethod
    def can_measure(tensor: Any) -> bool:
        if type(tensor) not in (torch.Tensor, Parameter) or tensor.layout is not torch.strided:
            return False
        if tensor.is_meta or tensor.is_nested or is_wrapped_by_torch_func(tensor):
            return False
        is_plain = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0
        return bool(is_plain and tensor.untyped_storage().nbytes())

    @property
    def worst(self) -> float:
        """NaN, inf or -inf if the tensor holds one, in that order, and otherwise 0."""
        low, high = map(float, self.values)
        return high if not math.isfinite(high) else 0.0 if math.isfinite(low) else low


@dataclass(eq=False)
class TensorState:
    """One state of a tensor. An operation in place makes another."""

    operation: str | None
    """None for a tensor that came from outside the step. Its site is then that of its first use."""
    site: Site
    sources: list[TensorState]
    extremes: Extremes | None
    has_graph: bool
    outside: weakref.ref[torch.Tensor] | int | None = None
    """For a tensor from outside. A parameter goes by its id: with a weak reference it cannot be swapped."""

    @property
    def is_of_the_loss(self) -> bool:
        return self.site.loss_module is not None or _LOSS_NAME.search(self.operation or "") is not None

    @property
    def worst(self) -> float:
        return self.extremes.worst if self.extremes else 0.0


class Dataflow:
    def __init__(self) -> None:
        self._made: dict[int, tuple[weakref.ref[torch.Tensor], TensorState]] = {}
        self._node_counts: list[int] = []
        self._node_makers: list[TensorState] = []
        """The operations in their order, each with the count of autograd nodes after it."""

    def forget(self) -> None:
        self._made, self._node_counts, self._node_makers = {}, [], []

    def maker_of(self, tensor: torch.Tensor) -> TensorState | None:
        reference, made = self._made.get(id(tensor), (None, None))
        return made if reference and reference() is tensor else None

    def maker_of_node(self, node: Node) -> TensorState | None:
        index = bisect_right(self._node_counts, private.node_number(node))
        return self._node_makers[index] if index < len(self._node_makers) else None

    def sources(self, arguments: object, site: Site) -> list[TensorState]:
        """The states of an operation's arguments. Take them before it runs, as it may change them."""
        return [self.maker_of(tensor) or self._from_outside(tensor, site) for tensor in tensors_in(arguments)]

    def add(self, operation: str, site: Site, sources: list[TensorState], results: object) -> None:
        if len(self._node_makers) > _MOST_TENSORS:
            self.forget()
        for tensor in tensors_in(results):
            if not isinstance(tensor, Parameter) and Extremes.can_measure(tensor):
                made = TensorState(operation, site, sources, Extremes(tensor), tensor.requires_grad)
                self._made[id(tensor)] = weakref.ref(tensor), made
                self._node_counts.append(private.next_node_number())
                self._node_makers.append(made)

    def _from_outside(self, tensor: torch.Tensor, site: Site) -> TensorState:
        if isinstance(tensor, Parameter):
            return TensorState(None, site, [], None, True, id(tensor))
        is_measured = Extremes.can_measure(tensor) and tensor.numel() <= _LARGEST_INPUT
        extremes, reference = Extremes(tensor) if is_measured else None, weakref.ref(tensor)
        made = TensorState(None, site, [], extremes, has_graph(tensor), reference)
        self._made[id(tensor)] = reference, made
        return made


def has_graph(tensor: torch.Tensor) -> bool:
    # Asking a view for its `grad_fn` raises, if it was made under no_grad and has been changed since.
    return tensor.requires_grad and (private.is_view(tensor) or tensor.grad_fn is not None)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if value.is_floating_point():
            yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, (int, float)):
                yield from tensors_in(item)


def current_site() -> Site:
    """Inside a module the line may be a library's, as the user's own would only say `model(x)`."""
    frame: FrameType | None = sys._getframe(1)
    module = loss_module = line = None
    while frame and module is None:
        code = frame.f_code
        if code is MODULE_CALL:
            running = frame.f_locals["self"]
            if not _LOSS_NAME.search(type(running).__name__) or _has_layers(running):
                module = weakref.ref(running)
            elif loss_module is None:
                loss_module = weakref.ref(running)
        elif line is None and is_model_code(code.co_filename):
            line = Frame(code.co_filename, frame.f_lineno)
        frame = frame.f_back
    if module is None:
        return Site(None, loss_module, frames.current_users() or line)
    return Site(module, loss_module, line or _line_that_calls_a_layer(frame))


def _line_that_calls_a_layer(frame: FrameType | None) -> Frame | None:
    """The line that calls one of torch's layers: in the module around it, or else in the user's code."""
    while frame and not is_model_code(frame.f_code.co_filename):
        frame = frame.f_back
    line = Frame(frame.f_code.co_filename, frame.f_lineno) if frame else None
    if frame and frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals["self"], Module):
        return line
    return frames.current_users() or line


def _has_layers(module: Module) -> bool:
    """Such as a "ModelWithLoss", which is no loss."""
    return any(part is not None and weight_slots(part) for part in module.modules() if part is not module)


def path_to_the_origin(made: TensorState, bad_weights: set[int]) -> list[TensorState]:
    """From a tensor that is not finite back to the first that was not. A mask's -inf is never the first."""
    path = [made]
    while True:
        spoilt: list[tuple[bool, int, TensorState]] = []
        for source in path[-1].sources:
            worst = (
                math.nan
                if isinstance(source.outside, int) and source.outside in bad_weights
                else source.worst
            )
            if worst and (worst != -math.inf or not _is_a_mask(source)):
                spoilt.append((not math.isnan(worst), len(spoilt), source))
        if not spoilt:
            return path
        path.append(min(spoilt)[2])


def _is_a_mask(made: TensorState) -> bool:
    """Whether a tensor's -inf was put there on purpose, as opposed to by log(0) or an overflow."""
    while sources := [source for source in made.sources if source.worst == -math.inf]:
        made = sources[0]
    if made.operation is None:
        return made.site.module is not None or not made.has_graph
    # Such as `ones * -inf`, or the logarithm of a table of 0 and 1.
    return _FILLS.fullmatch(made.operation) is not None or not made.has_graph


class BackwardFlow:
    """The gradients between the nodes of one backward pass, to find the first that is not finite."""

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
            arrival for node, given in self._arrived.items() if leaf_of(node) is not None for arrival in given
        ]
        if summaries.all_finite(value for _, extremes in at_leaves for value in extremes.values):
            return None
        found, given = None, at_leaves
        while bad := [(node, worst) for node, extremes in given if (worst := extremes.worst)]:
            found = min(bad, key=lambda pair: not math.isnan(pair[1]))
            given = self._arrived.get(found[0], [])
        return found

    def _ran(self, node: Node, gradients: tuple[torch.Tensor, ...], _: object) -> None:
        for target, gradient in zip(self.graph.inputs[node], gradients):
            if target is not None and Extremes.can_measure(gradient):
                self._arrived.setdefault(target, []).append((node, Extremes(gradient)))
