"""The work of a graph that Dynamo has traced, from the shapes of its example values.

The graph is only read. Symbolic sizes are taken as plain expressions, since to compare one would add a guard.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gputui.probe.observers.flops import formulas
from gputui.probe.observers.flops.formulas import Flops, Shape, Uncountable
from gputui.probe.observers.flops.signs import Lookup, Signs

_FIRST_FACTOR = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1}
_HAS_NO_FORMULA = re.compile(
    r"^(bilinear|tensordot|multi_dot|chain_matmul|addbmm|cdist|convolution|lstm|gru|rnn_|linear_cross)|_mm$|"
    r"_attention|_transformer_encoder|triton_kernel|^(cond|while_loop|scan|map_impl|run_const_graph)$"
)
_KNOWN_NAMESPACES = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "fsdp", "torchvision")
_MOST_SIZES = 1_000


class Sized(NamedTuple):
    """A graph's work at the sizes of one run."""

    forward: float
    backward: float
    lookups: list[Lookup]
    signs: Signs
    batch: int | None
    """The size of the batch, as a layer of attention has seen it."""


class CompiledGraph:
    def __init__(self, module: Any) -> None:
        self.uncountable: str | None = None
        self.first_input: int | None = None
        """The place among its arguments of the first tensor that no module holds."""
        self.weights: list[int] = []
        """The places of the parameters."""
        self._forward = self._backward = Flops()
        self._lookups: list[Lookup] = []
        self._signs = Signs()
        self._batch: Any = None
        self._symbols: dict[Any, tuple[int, int]] = {}
        """Where each symbolic size is found: in which argument, and along which axis."""
        self._sized: dict[tuple[int, ...], Sized] = {}
        self._read_arguments(module)
        self._read(module)

    @property
    def does_work(self) -> bool:
        return bool(self._forward.total != 0 or self._lookups or self.uncountable)

    def at(self, arguments: Sequence[Any]) -> Sized:
        sizes = tuple(arguments[place].shape[axis] for place, axis in self._symbols.values())
        if sizes not in self._sized:
            if len(self._sized) > _MOST_SIZES:
                self._sized.clear()
            self._sized[sizes] = self._evaluate(dict(zip(self._symbols, sizes)))
        return self._sized[sizes]

    def _evaluate(self, sizes: dict[Any, int]) -> Sized:
        def value(size: Any) -> int:
            size = size if isinstance(size, int) else size.xreplace(sizes)
            if getattr(size, "free_symbols", None):
                self.uncountable = "a size that depends on the data"
                return 0
            return int(size)

        signs = Signs(
            self._signs.mixes_positions,
            set(map(value, self._signs.classes)),
            set(map(value, self._signs.product_rows)),
            {tuple(map(value, shape)) for shape in self._signs.means},
        )
        lookups = [one._replace(shape=tuple(map(value, one.shape))) for one in self._lookups]
        batch = None if self._batch is None else value(self._batch)
        return Sized(value(self._forward.total), value(self._backward.total), lookups, signs, batch)

    def _read_arguments(self, module: Any) -> None:
        for place, node in enumerate(node for node in module.graph.nodes if node.op == "placeholder"):
            tensor = _example(node)
            if not isinstance(tensor, torch.Tensor):
                continue
            if isinstance(tensor, torch.nn.Parameter):
                self.weights.append(place)
            elif (
                self.first_input is None and tensor.dim() and not re.search("_(buffers|modules)_", node.name)
            ):
                self.first_input = place
            for axis, size in enumerate(_shape(tensor)):
                if getattr(size, "is_Symbol", False):
                    self._symbols.setdefault(size, (place, axis))

    def _read(self, module: Any) -> None:
        names = set()
        for node in module.graph.nodes:
            if node.op not in ("call_function", "call_method", "call_module"):
                continue
            name = _name(node)
            names.add(name)
            try:
                self._read_node(module, node, name)
            except Uncountable as error:
                self.uncountable = str(error)
            except (AttributeError, IndexError, KeyError, TypeError, ValueError):
                self.uncountable = f"{name}, called in an unusual way"
        if "softmax" in names and names & {"matmul", "bmm", "baddbmm", "einsum"}:
            self._signs.mixes_positions = True

    def _read_node(self, module: Any, node: Any, name: str) -> None:
        given = [_example(one) for one in (*node.args, *node.kwargs.values())]
        operands, result = [one for one in given if isinstance(one, torch.Tensor)], _example(node)
        if name in _FIRST_FACTOR:
            left, right = operands[_FIRST_FACTOR[name] :][:2]
            forward = formulas.product(_shape(result), _shape(left)[-1])
            self._add(forward, result, left, right)
            self._signs.product_rows.add(math.prod(_shape(result)[:-1]))
        elif re.fullmatch(r"conv(_transpose)?\dd", name):
            positions = operands[0] if "transpose" in name else result
            self._add(formulas.convolution(_shape(positions), _shape(operands[1])), result, *operands[:2])
            self._signs.mixes_positions |= name == "conv1d"
        elif name in ("scaled_dot_product_attention", "flex_attention"):
            query, key, value = map(_shape, operands[:3])
            result = result[0] if isinstance(result, (tuple, list)) else result
            self._add(formulas.attention(query, key[-2], value[-1]), result, result, result)
            self._signs.mixes_positions = True
        elif name == "multi_head_attention_forward":
            self._add_attention_layer(operands, result[0])
        elif name == "einsum":
            self._add_einsum(given[0], operands, result)
        elif name == "embedding":
            ids, table = operands[:2]
            entries, width = _shape(table)
            self._lookups.append(Lookup(hash(node.all_input_nodes[1].name), entries, width, _shape(ids)))
        elif name in ("cross_entropy", "log_softmax"):
            self._signs.classes |= {*_shape(operands[0])[1:2], _shape(operands[0])[-1]}
        elif name == "mean":
            self._signs.means.add(_shape(result))
        elif _HAS_NO_FORMULA.search(name) or _is_foreign(node):
            raise Uncountable(name)
        elif body := next(_bodies(module, node), None):
            self._read(body)

    def _add(self, forward: Flops, result: Any, *factors: Any) -> None:
        """Each factor that needs a gradient costs as much again."""
        gradients = sum(one.requires_grad for one in factors) if result.requires_grad else 0
        self._forward = self._forward.plus(forward)
        self._backward = self._backward.plus(forward.times(gradients))

    def _add_attention_layer(self, operands: list[Any], result: Any) -> None:
        width, weight = _shape(result)[-1], next(one for one in operands[3:] if one.dim() == 2)
        for one in operands[:3]:
            self._add(formulas.product(_shape(one), width), result, one, weight)
        self._add(formulas.product(_shape(result), width), result, result, weight)
        self._add(formulas.attention(_shape(result), _shape(operands[1])[0], width), result, result, result)
        self._signs.mixes_positions = True
        if self._batch is None and result.dim() == 3:
            self._batch = _shape(result)[1]

    def _add_einsum(self, equation: str, operands: list[Any], result: Any) -> None:
        if len(operands) == 1:
            return
        terms, _, kept = equation.replace(" ", "").partition("->")
        left, right = terms.split(",")
        before, _, after = left.partition("...")
        shape = _shape(operands[0])
        sizes = {**dict(zip(before, shape)), **dict(zip(reversed(after), reversed(shape)))}
        summed = [size for letter, size in sizes.items() if letter in right and letter not in kept]
        if summed:
            self._add(formulas.product(_shape(result), math.prod(summed)), result, *operands)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


def _shape(tensor: Any) -> tuple[Any, ...]:
    shape: Shape = tensor.shape
    return tuple(size if isinstance(size, int) else size.node.expr for size in shape)


def _name(node: Any) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return re.sub(r"^__(matmul)__$|^linalg_(\w+)$", r"\1\2", name.partition(".")[0])


def _is_foreign(node: Any) -> bool:
    """Whether it is a custom operator, or something else that Dynamo has not looked into."""
    if node.op != "call_function":
        return bool(node.op == "call_module")
    operator = getattr(node.target, "_overloadpacket", node.target)
    if isinstance(operator, torch._ops.OpOverloadPacket):
        return operator._qualified_op_name.partition("::")[0] not in _KNOWN_NAMESPACES
    library = (getattr(operator, "__module__", None) or "torch").partition(".")[0]
    return library not in ("torch", "_operator", "operator", "builtins", "math", "einops")


def _bodies(module: Any, node: Any) -> Iterator[Any]:
    """The graphs that a node runs, such as a checkpointed block. An autograd function's forward is first."""
    for source in node.all_input_nodes:
        if source.op == "get_attr" and isinstance(
            body := getattr(module, source.target), torch.fx.GraphModule
        ):
            yield body
