"""Gradient caching, as in contrastive losses with large batches. The loss counts once, and not twice.

The first pass takes the loss only as far as the embeddings, which were cut from the model. The model is then
run again for each chunk. That starts either from a copy of the loss, with a hook, or from a dot product with
the cached gradient, whose value means nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gputui.probe.core.backward.passes import BackwardKind
from gputui.probe.core.script.optimizers import Optimizers
from gputui.torch_tools.graph import Node, leaf_of, operation

_PASSES_TO_LOOK_AT = 8
"""So many of a new optimizer's passes show whether the script caches gradients."""


class CachedGradients:
    def __init__(self, optimizers: Optimizers) -> None:
        self.are_used = False
        self._optimizers = optimizers
        self._passes_left = 0

    def look_again(self) -> None:
        self._passes_left = _PASSES_TO_LOOK_AT

    def kind_of(self, outputs: Sequence[object], so_far: BackwardKind) -> BackwardKind:
        """That of a pass from a scalar. `so_far` is the kind of the passes before it in its step."""
        if not (self.are_used or self._passes_left) or not self._optimizers.alive:
            return BackwardKind.LOSS
        self._passes_left = max(self._passes_left - 1, 0)
        nodes = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor)]
        if self._end_at_embeddings(nodes):
            self.are_used = True
            return BackwardKind.CACHED
        is_a_surrogate = so_far is BackwardKind.CACHED and all(map(_is_a_product_with_a_constant, nodes))
        return BackwardKind.ACTIVATIONS if is_a_surrogate else BackwardKind.LOSS

    def _end_at_embeddings(self, nodes: list[Node]) -> bool:
        """Whether a pass reaches no weight, other than a scalar such as a temperature."""
        unseen, seen, ends = list(nodes), set(), set()
        while unseen:
            node = unseen.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            leaf = leaf_of(node)
            if leaf is not None and leaf.numel() > 1:
                if isinstance(leaf, torch.nn.Parameter):
                    return False
                ends.add(id(leaf))
            if "Checkpoint" in type(node).__name__:  # A reentrant one hides its weights.
                return False
            unseen += [source for source, _ in node.next_functions]
        return bool(ends) and not any(id(weight) in ends for weight in self._optimizers.weights())


def _is_a_product_with_a_constant(node: Node) -> bool:
    """Whether it is a dot product with a tensor that needs no gradient, a sum of such, or a multiple."""
    sources = [source for source, _ in node.next_functions] if node is not None else []
    with_a_gradient, name = [source for source in sources if source is not None], operation(node)
    if name == "Sum":
        return operation(sources[0]) == "Mul" and any(
            factor is None for factor, _ in sources[0].next_functions
        )
    if name == "Dot":
        return len(with_a_gradient) == 1
    return name in ("Add", "Mul", "Div") and all(map(_is_a_product_with_a_constant, with_a_gradient))
