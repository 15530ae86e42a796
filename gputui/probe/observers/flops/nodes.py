"""The FLOPs of an autograd graph, from the shapes that its nodes keep. No saved tensor is unpacked."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gputui.probe.observers.flops import formulas
from gputui.probe.observers.flops.formulas import Flops, Shape, Uncountable
from gputui.probe.observers.flops.signs import Lookup, Signs
from gputui.torch_tools.graph import Graph, Node, leaf_of, operation, shape_of

_HAS_NO_FORMULA = re.compile(
    r"Conv|Attention|Rnn|Lstm(?!Cell)|Mm|Matmul|Linear(?!\d)|Trilinear$|Add(bmm|mv)|Cdist|EuclideanDist|Sparse.*mm"
)
_SELECTIONS = ("IndexBackward", "IndexSelect", "MaskedSelect", "RepeatInterleave")
_LIGHT_EXTENSIONS = re.compile(r"^torch::autograd::(?!CppNode)|ROI(Align|Pool)")
_LIGHT_LIBRARIES = ("torch.", "deepspeed.runtime.zero.", "fairscale.nn.data_parallel.")
"""Their own autograd functions move tensors between ranks, or run hooks and nested passes."""


class NodeWork(NamedTuple):
    """What one node stands for."""

    forward: Flops
    backward: Flops


class Pass:
    """The nodes that a backward pass will run. It keeps the graph alive, so do not keep it."""

    def __init__(self, outputs: Sequence[Any], inputs: Sequence[Any] = ()) -> None:
        self.graph = Graph(outputs)
        self._wanted = _leading_to(self.graph, inputs) if inputs else None
        self.nodes = [node for node in self.graph.inputs if leaf_of(node) is None]

    def work(self, node: Node) -> NodeWork | None:
        """The work of one node of the autograd graph.

        None for a node that has no products. Raises Uncountable for one that may have some.
        """
        name = operation(node)
        formula = _attention if name.startswith("ScaledDotProduct") else _FORMULAS.get(name)
        if formula is None:
            _check_that_it_is_light(node, name)
            return None
        needs = [self._needs_gradient(source) for source, _ in node.next_functions]
        return formula(node, needs)

    def selects(self) -> bool:
        """Whether it picks values by a mask or an index, so that the data may decide how much is done."""
        return any(type(node).__name__.startswith(_SELECTIONS) for node in self.nodes)

    def signs(self) -> Signs:
        signs, names = Signs(), set()
        for node in self.nodes:
            name = operation(node)
            names.add(name)
            if name == "LogSoftmax" and (shape := shape_of(node)):
                signs.classes |= {*shape[1:2], shape[-1]}
            elif name in ("Mm", "Addmm"):
                signs.product_rows.add(_result(node)[0])
            elif name == "Mean":
                signs.means.add(shape_of(node) or ())
        fused = any(name.startswith("ScaledDotProduct") or "Rnn" in name for name in names)
        has_softmax = bool(names & {"Softmax", "SafeSoftmax"})
        signs.mixes_positions = fused or (has_softmax and bool(names & {"Bmm", "Baddbmm"}))
        return signs

    def lookups(self) -> Iterator[Lookup]:
        """The lookups in tables that are trained, in the order of the forward pass."""
        embeddings = [node for node in self.nodes if operation(node) == "Embedding"]
        for node in sorted(embeddings, key=lambda one: one._sequence_nr()):
            if table := _operand(node, 0):
                yield Lookup(id(node.next_functions[0][0]), table[0], table[-1], tuple(_result(node)[:-1]))

    def _needs_gradient(self, source: Node | None) -> bool:
        return source is not None and (self._wanted is None or source in self._wanted)


def _leading_to(graph: Graph, inputs: Sequence[Any]) -> set[Node]:
    """The nodes from which one of these tensors is reached. `autograd.grad` runs no others."""
    users: dict[Node, list[Node]] = {}
    for node, sources in graph.inputs.items():
        for source in sources:
            users.setdefault(source, []).append(node)
    leaves = {id(one) for one in inputs}
    makers = {getattr(one, "grad_fn", None) or getattr(one, "node", None) for one in inputs}
    unseen = [node for node in graph.inputs if node in makers or id(leaf_of(node)) in leaves]
    found = set()
    while unseen:
        if (node := unseen.pop()) not in found:
            found.add(node)
            unseen += users.get(node, ())
    return found


def _check_that_it_is_light(node: Node, name: str) -> None:
    function = getattr(node, "_forward_cls", None)
    if function is not None:
        is_opaque = name.startswith(("GeneratedBackwardFor", "CompiledFunction", "Flex", "Graphed"))
        is_known = function.__module__.startswith(_LIGHT_LIBRARIES) or name == "CheckpointFunction"
        is_light = not is_opaque and (is_known or _is_like_an_activation(node))
    elif name == "CppFunction":
        name = node.name()
        is_light = bool(_LIGHT_EXTENSIONS.search(name))
    else:
        is_light = name.startswith("Upsample") or not _HAS_NO_FORMULA.search(name)
    if not is_light:
        raise Uncountable(name)


def _is_like_an_activation(node: Node) -> bool:
    """Whether a script's own function keeps the shape of its operand, and takes no matrix beside it."""
    result = shape_of(node)
    operands = [_operand(node, index) for index in range(len(node.next_functions))]
    others = [shape for shape in operands if shape is not None and shape != result]
    if result not in operands or operands.count(result) > 1 or any(len(shape) > 1 for shape in others):
        return False
    kept = [_shape_as_saved(one) for one in node._raw_saved_tensors]
    kept += [tuple(one.shape) for one in vars(node).values() if isinstance(one, torch.Tensor)]
    return all(shape is None or shape == result or len(shape) < 2 for shape in kept)


def _result(node: Node) -> Shape:
    return tuple(node._input_metadata[0].shape)


def _operand(node: Node, index: int, saved_as: str = "") -> Shape | None:
    """The shape of an operand, if it needs a gradient or has been saved as it is."""
    source, output = node.next_functions[index]
    if source is not None:
        return tuple(source._input_metadata[output].shape)
    return _shape_as_saved(getattr(node, f"_raw_saved_{saved_as}", None))


def _shape_as_saved(saved: Any) -> Shape | None:
    # Unpacking it would run a checkpoint's forward pass again, or fetch it from where it was offloaded.
    tensor = getattr(saved, "data", None) if getattr(saved, "unpack_hook", True) is None else None
    return tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else None


def _product(first: int, *, batched: bool = False) -> Callable[[Node, list[bool]], NodeWork | None]:
    """The formula for a product of the operand at `first` and the next."""

    def work(node: Node, needs: list[bool]) -> NodeWork | None:
        left, right = _operand(node, first), _operand(node, first + 1)
        if left:
            inner = left[-1]
        elif right:
            inner = right[-2:][0]
        else:  # Only the bias is trained.
            inner = node._saved_mat1_sym_sizes[-1] if operation(node) == "Addmm" else 0
        forward = formulas.product(_result(node), inner, batched=batched)
        return NodeWork(forward, forward.times(sum(needs[first : first + 2])))

    return work


def _convolution(node: Node, needs: list[bool]) -> NodeWork:
    weight = _operand(node, 1, "weight")
    positions = _operand(node, 0, "input") if node._saved_transposed else _result(node)
    if weight is None or positions is None:
        raise Uncountable("a convolution whose shapes are hidden")
    forward = formulas.convolution(positions, weight)
    return NodeWork(forward, forward.times(sum(needs[:2])))


def _attention(node: Node, needs: list[bool]) -> NodeWork:
    result, key = _result(node), _operand(node, 1, "key") or _operand(node, 2, "value")
    if key is None:
        raise Uncountable("attention whose shapes are hidden")
    forward = formulas.attention((*result[:-1], key[-1]), key[-2], result[-1])
    return NodeWork(forward, forward.times(2 if any(needs[:3]) else 0))


def _recurrent(node: Node, needs: list[bool]) -> NodeWork:
    """Each matrix of a fused RNN is applied once at each position."""
    last = 3 if operation(node) == "MkldnnRnnLayer" else len(needs)  # Its states are matrices too.
    operands = [_operand(node, index) for index in range(1, last)]
    matrices = [math.prod(shape) for shape in operands if shape and len(shape) == 2]
    layers = 1 if last == 3 else node._saved_num_layers
    if len(matrices) < 2 * layers:
        raise Uncountable("a recurrent layer that is frozen")
    forward = formulas.product(_result(node)[:-1], sum(matrices))
    for_the_input = formulas.product(_result(node)[:-1], 0 if needs[0] else matrices[0])
    return NodeWork(forward, forward.times(2).plus(for_the_input.times(-1)))


_FORMULAS: dict[str, Callable[[Node, list[bool]], NodeWork | None]] = {
    "Mm": _product(0),
    "Mv": _product(0),
    "Addmm": _product(1),
    "Bmm": _product(0, batched=True),
    "Baddbmm": _product(1, batched=True),
    "Convolution": _convolution,
    "CudnnRnn": _recurrent,
    "MkldnnRnnLayer": _recurrent,
}
