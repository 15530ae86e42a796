"""The autograd graph that a backward pass is about to run."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch

from gputui.torch_private.core import result_metadata

Node = Any
"""torch.autograd.graph.Node. Each operation adds attributes of its own, which torch does not declare."""


class Graph:
    """It keeps the graph alive, so do not keep it."""

    def __init__(self, outputs: Iterable[object]) -> None:
        tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
        unseen: list[Node] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
        self.inputs: dict[Node, list[Node | None]] = {}
        """For each node, those that made its operands. None is an operand that needs no gradient."""
        self.leaves: dict[int, torch.Tensor] = {}
        """The tensors that the pass gives a gradient, by id."""
        while unseen:
            node = unseen.pop()
            if node in self.inputs:
                continue
            self.inputs[node] = [source for source, _ in node.next_functions]
            unseen += [source for source in self.inputs[node] if source is not None]
            if (leaf := leaf_of(node)) is not None:
                self.leaves[id(leaf)] = leaf

    @property
    def parameters(self) -> dict[int, torch.Tensor]:
        return {key: leaf for key, leaf in self.leaves.items() if isinstance(leaf, torch.nn.Parameter)}


def leaf_of(node: Node) -> torch.Tensor | None:
    leaf: torch.Tensor | None = node.variable if type(node).__name__ == "AccumulateGrad" else None
    return leaf


def operation(node: Node | None) -> str:
    """The name of the forward operation, such as "Softmax" for SoftmaxBackward0."""
    return re.sub(r"Backward\d*$", "", type(node).__name__)


def shape_of(node: Node) -> tuple[int, ...] | None:
    """The shape of the forward operation's result, if it has just one."""
    results = result_metadata(node)
    return tuple(results[0].shape) if len(results) == 1 and not results[0].is_nested_tensor else None
