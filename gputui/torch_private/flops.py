"""torch's private names that the FLOP counter needs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._guards import TracingContext

Node = Any
Shape = tuple[int, ...]

_autograd = torch._C._autograd

# Calls of modules

Convolution = nn.modules.conv._ConvNd
MODULE_CALL = nn.Module._call_impl.__code__
OUTER_MODULE_CALL = nn.Module._wrapped_call_impl.__code__


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_autograd_function() -> bool:
    """Its `forward` runs with forward-mode gradients off, as otherwise only inference mode does."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_compiler_tracing() -> bool:
    return TracingContext.try_get() is not None


def place_in_memory(tensor: Tensor) -> tuple[Tensor, Hashable] | None:
    """The plain tensor that holds its values, and which of those they are, in which version."""
    base = tensor if tensor._base is None else tensor._base
    if type(base) is not Tensor or tensor.layout is not torch.strided or tensor.is_inference():
        return None
    return base, (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor._version)


# Autograd nodes

next_node_number = _autograd._get_sequence_nr
"""The number that this thread's next node will get."""


def running_node_number() -> int:
    """That of the node whose backward function this thread is in, or -1."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else node_number(node)


def node_number(node: Node) -> int:
    return int(node._sequence_nr())


def result_shape(node: Node, output: int = 0) -> Shape:
    return tuple(node._input_metadata[output].shape)


def saved_setting(node: Node, name: str) -> Any:
    return getattr(node, f"_saved_{name}")


def saved_shape(node: Node, name: str) -> Shape | None:
    return _shape_as_saved(getattr(node, f"_raw_saved_{name}", None))


def custom_function(node: Node) -> type[torch.autograd.Function] | None:
    return getattr(node, "_forward_cls", None)


def shapes_kept_by_function(node: Node) -> list[Shape | None]:
    attributes = [tuple(value.shape) for value in vars(node).values() if isinstance(value, Tensor)]
    return [*map(_shape_as_saved, node._raw_saved_tensors), *attributes]


def _shape_as_saved(saved: Any) -> Shape | None:
    # Unpacking it would run a checkpoint's forward pass again, or fetch it from where it was offloaded.
    tensor = getattr(saved, "data", None) if getattr(saved, "unpack_hook", True) is None else None
    return tuple(tensor.shape) if isinstance(tensor, Tensor) else None


# Operators

FUSED_LINEAR = "_addmm_activation"
NAMESPACES_WITHOUT_PRODUCTS = (
    "prim",
    "prims",
    "profiler",
    "c10d",
    "_c10d_functional",
    "fsdp",
    "FSDP",
    "torchvision",
)
"""An operator of any library but these and aten may hold a product."""

# The legacy profiler

ProfilerEvent = Any
is_profiler_on = _autograd._profiler_enabled
stop_profiler = _autograd._disable_profiler_legacy
"""Returns a list of events for each thread."""


def start_profiler() -> None:
    """It records this thread's operators, with the shapes of their inputs."""
    config = ProfilerConfig(ProfilerState.CPU, True, False, False, False, False, _ExperimentalConfig())
    _autograd._enable_profiler_legacy(config)


# Compiled graphs

COMPILED_FUNCTION_PREFIX = "__compiled_fn"


def operator_namespace(target: object) -> str | None:
    """Such as "aten", or None for a function that is no operator."""
    operator = getattr(target, "_overloadpacket", target)
    if not isinstance(operator, torch._ops.OpOverloadPacket):
        return None
    return str(operator._qualified_op_name).partition("::")[0]
