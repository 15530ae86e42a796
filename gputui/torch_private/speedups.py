"""For the speed-ups. Without one of these none is applied, and a notice says so."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Sequence
from operator import methodcaller
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as modules
from torch.nn.modules.batchnorm import _NormBase

# Modules

EAGER_CALL = "_call_impl"
"""The method that runs a module's hooks and its `forward`."""
TABLES_OF_A_WALK = ("_modules", "_parameters")
MEMBER_TABLES = (*TABLES_OF_A_WALK, "_buffers")
FORWARD_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
BACKWARD_HOOK_TABLES = ("_backward_hooks", "_backward_pre_hooks")
HOOK_OPTION_TABLES = (
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
GLOBAL_FORWARD_HOOKS = (modules._global_forward_hooks, modules._global_forward_pre_hooks)
GLOBAL_BACKWARD_HOOKS = (modules._global_backward_hooks, modules._global_backward_pre_hooks)
TEST_THE_MASK = "_detect_is_causal_mask"
"""A function of torch.nn.modules.transformer."""
RunningStatistics: type[Module] = _NormBase
COMPILED_FUNCTION_PREFIX = "__compiled_fn"
COMPILER_PACKAGES = ("torch._dynamo", "torch._inductor", "torch._functorch")
DYNAMO_INTERPRETER = "torch._dynamo.symbolic_convert"
"""The module that makes an InstructionTranslatorBase for each function that it traces."""
DYNAMO_CONVERTER = "torch._dynamo.convert_frame"
COMPILERS_ENTRIES = (os.path.join("_dynamo", "convert_frame.py"), os.path.join("_inductor", "compile_fx.py"))
"""The files in which compiling begins, for a forward pass and for a backward pass."""


def recompile_for_new_hooks() -> None:
    """By default, compiled code ignores a hook that is added later to one of its modules."""
    importlib.import_module("torch._dynamo.config").skip_nnmodule_hook_guards = False  # type: ignore[attr-defined]


def being_traced(translator: Any) -> tuple[CodeType, CodeType, dict[str, Any]]:
    """The code that is being compiled, and the code and globals of the function that tracing has reached."""
    return translator.output.root_tx.f_code, translator.f_code, translator.f_globals


def has_forward_hooks(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


# What is going on around a call

is_jit_tracing = torch._C._is_tracing
is_profiler_on = torch._C._autograd._profiler_enabled


def is_capturing() -> bool:
    """Whether the script is capturing a graph of its own."""
    return torch.cuda.is_initialized() and torch._C._cuda_isCurrentStreamCapturing()


def is_in_autograd_function() -> bool:
    """Its `forward` runs with forward-mode gradients off, as otherwise only inference mode does."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def are_saved_tensors_hooked() -> bool:
    """As they are inside a checkpoint."""
    if innermost := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return innermost(True) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


# Autograd

next_node_number = torch._C._autograd._get_sequence_nr
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
keeps_the_graph = torch._C._autograd._get_current_graph_task_keep_graph


def run_backward(outputs: Sequence[Tensor], gradients: Sequence[Tensor], *, keep_graph: bool = False) -> None:
    """`backward` without its Python, and so without anybody's hooks on that."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.run_backward(tuple(outputs), tuple(gradients), keep_graph, False, (), True, True)


def differentiable_gradients(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[Tensor | None, ...]:
    """The same for `autograd.grad` with `create_graph`."""
    engine: Any = torch.autograd.Variable._execution_engine
    return tuple(
        engine.run_backward(tuple(outputs), tuple(gradients), True, True, tuple(inputs), True, False)
    )


def function_of(node: Any) -> type | None:
    """The subclass of `autograd.Function` that has made a node, if one has."""
    return getattr(type(node), "_forward_cls", None)


def rnn_dropout_state(node: Any) -> Tensor | None:
    """cuDNN keeps a generator of its own for the dropout between recurrent layers."""
    is_plain = type(node).__name__.startswith("CudnnRnn") and not node._raw_saved_dropout_state.unpack_hook
    return node._saved_dropout_state if is_plain else None


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


# Many tensors with one kernel

copy_all = torch._foreach_copy_
add_to_all = torch._foreach_add_
multiply_all = torch._foreach_mul

# Checkpointing and attention

CHECKPOINT_STAGES = "_checkpoint_without_reentrant_generator"
"""In torch.utils.checkpoint, the generator that runs up to a block's call, and then to its end."""


def attention_order() -> list[int]:
    return [int(backend) for backend in torch._C._get_sdp_priority_order()]


def set_attention_order(backends: list[int]) -> None:
    torch._C._set_sdp_priority_order(backends)


# Optimizers and ranks

GATHER_GROUP = "_init_group"
"""The method by which each of torch's optimizers lists the tensors that it is about to update."""


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
