"""The FLOPs of an autograd graph, from the shapes that its nodes keep. No saved tensor is unpacked."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from gputui.probe.observers.flops import formulas
from gputui.probe.observers.flops.formulas import Flops, Lookup, Shape, Uncountable
from gputui.torch_private import flops as private
from gputui.torch_tools.graph import Graph, Node, leaf_of, operation, shape_of

_FIRST_FACTOR = {"Mm": 0, "Mv": 0, "Bmm": 0, "Addmm": 1, "Baddbmm": 1}
_HAS_NO_FORMULA = re.compile(
    r"Conv|Attention|Rnn|Lstm(?!Cell)|Mm|Matmul|Linear(?!\d)|Trilinear$|Add(bmm|mv)|Cdist|EuclideanDist|Sparse.*mm"
)
_SELECTIONS = ("IndexBackward", "IndexSelect", "MaskedSelect", "RepeatInterleave")
_EXTENSIONS_WITHOUT_PRODUCTS = re.compile(r"^torch::autograd::(?!CppNode)|ROI(Align|Pool)")
_LIBRARIES_WITHOUT_PRODUCTS = ("torch.", "deepspeed.runtime.zero.", "fairscale.nn.data_parallel.")
"""Their own autograd functions move tensors between ranks, or run hooks and nested passes."""


def node_flops(node: Node) -> tuple[Flops, Flops] | None:
    """Those of the forward and of the backward pass, or None for a node without products."""
    name = operation(node)
    needs_grad = [source is not None for source, _ in node.next_functions]
    if name in _FIRST_FACTOR:
        forward = _product(node, name)
        return forward, forward.times(sum(needs_grad[_FIRST_FACTOR[name] :][:2]))
    if name == "Convolution":
        forward = _convolution(node)
        return forward, forward.times(sum(needs_grad[:2]))
    if name.startswith("ScaledDotProduct"):
        forward = _attention(node)
        return forward, forward.times(2 if any(needs_grad[:3]) else 0)
    if name in ("CudnnRnn", "MkldnnRnnLayer"):
        forward, on_the_input = _recurrent(node, name)
        return forward, forward.times(2).minus(Flops() if needs_grad[0] else on_the_input)
    _check_for_hidden_products(node, name)
    return None


def numbered_nodes(graph: Graph) -> dict[Node, int]:
    """A forward pass numbers the nodes that it makes in order."""
    return {node: private.node_number(node) for node in graph.inputs if leaf_of(node) is None}


def selects(graph: Graph) -> bool:
    """Whether it picks values by a mask or an index, so that the data may decide how much is done."""
    return any(type(node).__name__.startswith(_SELECTIONS) for node in graph.inputs)


def mixes_positions(graph: Graph) -> bool:
    """Whether it has attention or a recurrent layer."""
    names = set(map(operation, graph.inputs))
    is_fused = any(name.startswith("ScaledDotProduct") or "Rnn" in name for name in names)
    return is_fused or bool(names & {"Softmax", "SafeSoftmax"} and names & {"Bmm", "Baddbmm"})


def result_shapes(graph: Graph, *operations: str) -> list[Shape]:
    return [shape for node in graph.inputs if operation(node) in operations and (shape := shape_of(node))]


def lookups(graph: Graph) -> Iterator[Lookup]:
    """Those in tables that are trained, in the order of the forward pass."""
    embeddings = [node for node in graph.inputs if operation(node) == "Embedding"]
    for node in sorted(embeddings, key=private.node_number):
        if table := _operand(node, 0):
            yield Lookup(id(node.next_functions[0][0]), table[0], table[-1], private.result_shape(node)[:-1])


def _operand(node: Node, index: int, saved_as: str = "") -> Shape | None:
    """The shape of an operand, if it needs a gradient or has been saved as it is."""
    source, output = node.next_functions[index]
    return private.saved_shape(node, saved_as) if source is None else private.result_shape(source, output)


def _product(node: Node, name: str) -> Flops:
    first = _FIRST_FACTOR[name]
    if left := _operand(node, first):
        inner = left[-1]
    elif right := _operand(node, first + 1):
        inner = right[-2:][0]
    else:  # Only the bias is trained.
        inner = private.saved_setting(node, "mat1_sym_sizes")[-1] if name == "Addmm" else 0
    return formulas.product(private.result_shape(node), inner, batched=name in ("Bmm", "Baddbmm"))


def _convolution(node: Node) -> Flops:
    weight = _operand(node, 1, "weight")
    is_transposed = private.saved_setting(node, "transposed")
    positions = _operand(node, 0, "input") if is_transposed else private.result_shape(node)
    if weight is None or positions is None:
        raise Uncountable("a convolution whose shapes are hidden")
    return formulas.convolution(positions, weight)


def _attention(node: Node) -> Flops:
    result = private.result_shape(node)
    key = _operand(node, 1, "key") or _operand(node, 2, "value")
    if key is None:
        raise Uncountable("attention whose shapes are hidden")
    return formulas.attention((*result[:-1], key[-1]), key[-2], result[-1])


def _recurrent(node: Node, name: str) -> tuple[Flops, Flops]:
    """Those of all its matrices, and of the first alone. Each is applied once at each position."""
    is_one_layer = name == "MkldnnRnnLayer"
    end = 3 if is_one_layer else len(node.next_functions)  # The states of a single layer are matrices too.
    operands = [_operand(node, index) for index in range(1, end)]
    matrices = [math.prod(shape) for shape in operands if shape and len(shape) == 2]
    if len(matrices) < 2 * (1 if is_one_layer else private.saved_setting(node, "num_layers")):
        raise Uncountable("a recurrent layer that is frozen")
    positions = private.result_shape(node)[:-1]
    return formulas.product(positions, sum(matrices)), formulas.product(positions, matrices[0])


def _check_for_hidden_products(node: Node, name: str) -> None:
    if function := private.custom_function(node):
        is_opaque = name.startswith(("GeneratedBackwardFor", "CompiledFunction", "Flex", "Graphed"))
        is_known = function.__module__.startswith(_LIBRARIES_WITHOUT_PRODUCTS) or name == "CheckpointFunction"
        has_none = not is_opaque and (is_known or _is_like_an_activation(node))
    elif name == "CppFunction":
        name = node.name()
        has_none = bool(_EXTENSIONS_WITHOUT_PRODUCTS.search(name))
    else:
        has_none = name.startswith("Upsample") or not _HAS_NO_FORMULA.search(name)
    if not has_none:
        raise Uncountable(name)


def _is_like_an_activation(node: Node) -> bool:
    """Whether a script's own function keeps the shape of its operand, and takes no matrix beside it."""
    result = shape_of(node)
    operands = [_operand(node, index) for index in range(len(node.next_functions))]
    if result is None or operands.count(result) != 1:
        return False
    shapes = (*operands, *private.shapes_kept_by_function(node))
    return all(shape is None or shape == result or len(shape) < 2 for shape in shapes)
