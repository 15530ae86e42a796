"""For steps and losses. Without one of these the probe is off, and the run is `unchecked`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd.graph import Node
from torch.nn import Module, Parameter
from torch.utils.data.dataloader import _BaseDataLoaderIter

# Backward passes

RUN_BACKWARD, MAKE_GRADIENTS = "_engine_run_backward", "_make_grads"
"""`backward` and `autograd.grad` both end in these functions, whatever name a script has for them."""
running_pass_id = torch._C._current_graph_task_id
NO_PASS = -1
is_in_torch_func = torch._C._are_functorch_transforms_active
outside_torch_func = torch._C._DisableFuncTorch
tracing_context = torch._guards.TracingContext.try_get
set_grad_enabled = torch._C._set_grad_enabled
"""Several times as fast as the public one."""


def loss_scale(scaler: torch.amp.GradScaler | None) -> Tensor | None:
    return getattr(scaler, "_scale", None)


def saved_operand(node: Any) -> Tensor | None:
    """The second of a product or a quotient. None if reading it would run a checkpoint's forward pass."""
    operand: Tensor | None = (
        None if getattr(node._raw_saved_other, "unpack_hook", None) else node._saved_other
    )
    return operand


def result_metadata(node: Node) -> Any:
    """The shape and the kind of each result of a node's forward operation."""
    return getattr(node, "_input_metadata", ())


# Tensors

version_of: Callable[[Tensor], int] = attrgetter("_version")
weak_tensor_reference = torch._C._WeakTensorRef  # type: ignore[attr-defined]
is_wrapped_by_torch_func = torch._C._functorch.is_functorch_wrapped_tensor
unwrap_torch_func = torch._C._functorch.get_unwrapped
DTENSOR_SHARD = "_local_tensor"
count_dispatch_modes = torch._C._len_torch_dispatch_stack
outside_dispatch_modes: Callable[[], AbstractContextManager[None]] = torch._C._DisableTorchDispatch
outside_subclasses = torch._C.DisableTorchFunctionSubclass

# Modules. A subclass may have overridden the public methods.

child_slots: Callable[[Module], dict[str, Module | None]] = attrgetter("_modules")
weight_slots: Callable[[Module], dict[str, Parameter | None]] = attrgetter("_parameters")
buffer_slots: Callable[[Module], dict[str, Tensor | None]] = attrgetter("_buffers")
MODULE_CALL: CodeType = Module._call_impl.__code__
COMPILED_CALL = "_compiled_call_impl"
"""An attribute that every call of a module reads. If it is not None, it is called in the module's place."""


def is_built(module: Module) -> bool:
    return "_modules" in vars(module)


# Loaders

LoaderIterator = _BaseDataLoaderIter
dataset_of: Callable[[LoaderIterator], object] = attrgetter("_dataset")
sampler_of: Callable[[LoaderIterator], Any] = attrgetter("_index_sampler")
batches_given: Callable[[LoaderIterator], int] = attrgetter("_num_yielded")

# Dynamo

DYNAMO_ENTRY, DYNAMO_TRACER = "torch._dynamo.eval_frame", "torch._dynamo.output_graph"
"""The modules that have OptimizeContext and OutputGraph."""
_frames = torch._C._dynamo.eval_frame
set_frame_compiler = _frames.set_eval_frame
"""Sets the function that compiles this thread's Python frames, or None. Returns the one before."""
CAN_SKIP_CALLEES = hasattr(_frames, "set_code_exec_strategy")


def skip_in_dynamo(code: CodeType, *, with_callees: bool) -> None:
    if CAN_SKIP_CALLEES:
        actions = _frames._FrameAction
        callees = actions.SKIP if with_callees else actions.DEFAULT
        _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(actions.SKIP, callees))
    else:
        _frames.skip_code(code)  # type: ignore[attr-defined]


# CUDA. A build for the CPU has neither of these.


def quick_cuda_calls() -> tuple[Callable[[int], int], Callable[..., None]]:
    """One gives the address of a card's current stream, and the other records an event on a stream."""
    return torch._C._cuda_getCurrentRawStream, torch._C._CudaEventBase.record


# Sharded models and pipelines

FSDP2_MODULES = (
    "torch.distributed.fsdp._fully_shard._fsdp_common",
    "torch.distributed._composable.fsdp._fsdp_common",
)
PIPELINE_SHAPE_TRIALS = {"_initialize_stage", "_initialize_stages"}
microbatches_of: Callable[[object], int] = attrgetter("_n_microbatches")


def group_across_nodes(fsdp_model: Module) -> torch.distributed.ProcessGroup | None:
    return getattr(fsdp_model, "_inter_node_pg", None)


def first_stage_of(schedule: Any) -> Any:
    return schedule._stage if hasattr(schedule, "_stage") else schedule._stages[0]
