"""The FLOPs of a graph that Dynamo has traced, from the shapes of its example values.

The graph is only read. Symbolic sizes are taken as plain expressions, since to compare one would add a guard.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from gputui.probe.observers.flops import formulas
from gputui.probe.observers.flops.formulas import Flops, Lookup, Shape, Uncountable
from gputui.torch_private import flops as private

_FIRST_FACTOR = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1}
_HAS_NO_FORMULA = re.compile(
    r"^(bilinear|tensordot|multi_dot|chain_matmul|addbmm|cdist|convolution|lstm|gru|rnn_|linear_cross)|_mm$|"
    r"_attention|_transformer_encoder|triton_kernel|^(cond|while_loop|scan|map_impl|run_const_graph)$"
)
_KNOWN_LIBRARIES = ("torch", "operator", operator.add.__module__, "builtins", "math", "einops")
_MOST_SIZES = 1_000

Size = Any
"""An int, or a sympy expression."""


class CompiledWork(NamedTuple):
    """What a graph does at the sizes of one call."""

    forward: float
    backward: float
    uncountable: str | None
    lookups: list[Lookup]
    mixes_positions: bool
    scores: list[Shape]
    """The shapes that it takes a log-softmax of."""
    batch: int | None
    """The size of the batch, as a layer of attention has seen it."""


class CompiledGraph:
    def __init__(self, module: fx.GraphModule) -> None:
        self.main_input: int | None = None
        """The place among its arguments of the first tensor that no module holds."""
        self.weights: list[int] = []
        """The places of the parameters."""
        self._forward = self._backward = Flops()
        self._uncountable: str | None = None
        self._lookups: list[Lookup] = []
        self._mixes_positions = False
        self._scores: list[Shape] = []
        self._batch: Size = None
        self._symbols: dict[Size, tuple[int, int]] = {}
        """Where each symbolic size is found: in which argument, and along which axis."""
        self._work_at = functools.lru_cache(_MOST_SIZES)(self._evaluate)
        self._read_arguments(module)
        self._read(module)
        self.does_work = bool(self._forward.total != 0 or self._lookups or self._uncountable)

    def work_for(self, arguments: Sequence[Tensor]) -> CompiledWork:
        return self._work_at(tuple(arguments[place].shape[axis] for place, axis in self._symbols.values()))

    def _evaluate(self, sizes: tuple[int, ...]) -> CompiledWork:
        known = dict(zip(self._symbols, sizes))

        def value(size: Size) -> int:
            size = size if isinstance(size, int) else size.xreplace(known)
            if getattr(size, "free_symbols", None):
                self._uncountable = "a size that depends on the data"
                return 0
            return int(size)

        scores = [tuple(map(value, shape)) for shape in self._scores]
        lookups = [lookup._replace(shape=tuple(map(value, lookup.shape))) for lookup in self._lookups]
        batch = None if self._batch is None else value(self._batch)
        forward, backward = value(self._forward.total), value(self._backward.total)
        return CompiledWork(
            forward, backward, self._uncountable, lookups, self._mixes_positions, scores, batch
        )

    def _read_arguments(self, module: fx.GraphModule) -> None:
        for place, node in enumerate(node for node in module.graph.nodes if node.op == "placeholder"):
            tensor = _example(node)
            if not isinstance(tensor, Tensor):
                continue
            if isinstance(tensor, nn.Parameter):
                self.weights.append(place)
            elif self.main_input is None and tensor.dim() and not re.search("_(buffers|modules)_", node.name):
                self.main_input = place
            for axis, size in enumerate(_shape(tensor)):
                if getattr(size, "is_Symbol", False):
                    self._symbols.setdefault(size, (place, axis))

    def _read(self, module: fx.GraphModule) -> None:
        calls = {node: _name(node) for node in module.graph.nodes if node.op.startswith("call_")}
        for node, name in calls.items():
            try:
                self._read_node(module, node, name)
            except Uncountable as error:
                self._uncountable = str(error)
            except (AttributeError, IndexError, KeyError, TypeError, ValueError):
                self._uncountable = f"{name}, called in an unusual way"
        names = set(calls.values())
        if "softmax" in names and names & {"matmul", "bmm", "baddbmm", "einsum"}:
            self._mixes_positions = True

    def _read_node(self, module: fx.GraphModule, node: fx.Node, name: str) -> None:
        given = [_example(argument) for argument in (*node.args, *node.kwargs.values())]
        operands = [value for value in given if isinstance(value, Tensor)]
        result = _example(node)
        if name in _FIRST_FACTOR:
            left, right = operands[_FIRST_FACTOR[name] :][:2]
            self._add(formulas.product(_shape(result), _shape(left)[-1]), result, left, right)
        elif re.fullmatch(r"conv(_transpose)?\dd", name):
            positions = operands[0] if "transpose" in name else result
            self._add(formulas.convolution(_shape(positions), _shape(operands[1])), result, *operands[:2])
            self._mixes_positions |= name == "conv1d"
        elif name in ("scaled_dot_product_attention", "flex_attention"):
            query, key, value = map(_shape, operands[:3])
            result = result[0] if isinstance(result, (tuple, list)) else result
            self._add(formulas.attention(query, key[-2], value[-1]), result, result, result)
            self._mixes_positions = True
        elif name == "multi_head_attention_forward":
            self._add_attention_layer(operands, result[0])
        elif name == "einsum":
            self._add_einsum(given[0], operands, result)
        elif name == "embedding":
            entries, width = _shape(operands[1])
            table = hash(node.all_input_nodes[1].name)
            self._lookups.append(Lookup(table, entries, width, _shape(operands[0])))
        elif name in ("cross_entropy", "log_softmax"):
            self._scores.append(_shape(operands[0]))
        elif _HAS_NO_FORMULA.search(name) or _is_foreign(node):
            raise Uncountable(name)
        elif body := _body(module, node):
            self._read(body)

    def _add(self, forward: Flops, result: Tensor, *factors: Tensor) -> None:
        """Each factor that needs a gradient costs as much again."""
        gradients = sum(factor.requires_grad for factor in factors) if result.requires_grad else 0
        self._forward = self._forward.plus(forward)
        self._backward = self._backward.plus(forward.times(gradients))

    def _add_attention_layer(self, operands: list[Tensor], result: Tensor) -> None:
        width = _shape(result)[-1]
        weight = next(operand for operand in operands[3:] if operand.dim() == 2)
        for projected in (*operands[:3], result):
            self._add(formulas.product(_shape(projected), width), result, projected, weight)
        self._add(formulas.attention(_shape(result), _shape(operands[1])[0], width), result, result, result)
        self._mixes_positions = True
        if self._batch is None and result.dim() == 3:
            self._batch = _shape(result)[1]

    def _add_einsum(self, equation: str, operands: list[Tensor], result: Tensor) -> None:
        if len(operands) == 1:
            return
        terms, _, kept = equation.replace(" ", "").partition("->")
        left, right = terms.split(",")
        before, _, after = left.partition("...")
        shape = _shape(operands[0])
        sizes = {**dict(zip(before, shape)), **dict(zip(reversed(after), reversed(shape)))}
        if summed := [size for letter, size in sizes.items() if letter in right and letter not in kept]:
            self._add(formulas.product(_shape(result), math.prod(summed)), result, *operands)


def _example(argument: object) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def _shape(tensor: Tensor) -> Shape:
    sizes: Sequence[Size] = tensor.shape
    return tuple(size if isinstance(size, int) else size.node.expr for size in sizes)


def _name(node: fx.Node) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return re.sub(r"^__(matmul)__$|^linalg_(\w+)$", r"\1\2", name.partition(".")[0])


def _is_foreign(node: fx.Node) -> bool:
    """Whether it is a custom operator, or something else that Dynamo has not looked into."""
    if node.op != "call_function":
        return node.op == "call_module"
    if namespace := private.operator_namespace(node.target):
        return namespace not in ("aten", *private.NAMESPACES_WITHOUT_PRODUCTS)
    return (getattr(node.target, "__module__", None) or "torch").partition(".")[0] not in _KNOWN_LIBRARIES


def _body(module: fx.GraphModule, node: fx.Node) -> fx.GraphModule | None:
    """The graph that a node runs, such as a checkpointed block or an autograd function's forward."""
    held = (getattr(module, str(source.target)) for source in node.all_input_nodes if source.op == "get_attr")
    return next((body for body in held if isinstance(body, fx.GraphModule)), None)
