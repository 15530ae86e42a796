"""For the watch on the weights, and the search for silent bugs. Each is looked up only when it is used."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.graph import Node
from torch.optim import Optimizer

from gputui.torch_private.core import LoaderIterator

DDP_BEFORE_FORWARD = "_pre_forward"
DDP_SINK = "_DDPSink"
"""The autograd function that DDP may pass a model's outputs through."""

sparse_values: Callable[[Tensor], Tensor] = methodcaller("_values")
initial_scale: Callable[[GradScaler], float] = attrgetter("_init_scale")
workers_of: Callable[[LoaderIterator], int] = attrgetter("_num_workers")


def largest_magnitudes(tensors: list[Tensor]) -> Sequence[Tensor]:
    """That of each tensor, with one kernel for all."""
    return torch._foreach_norm(tensors, math.inf)


def is_custom_function(node: Node) -> bool:
    return hasattr(node, "_forward_cls")


def has_hooks_after_step(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_step_post_hooks", None))


def has_unscaled(scaler: GradScaler) -> bool:
    """Whether it has divided any optimizer's gradients by its scale since its last update."""
    return any(state["stage"].name != "READY" for state in scaler._per_optimizer_states.values())
