"""cuda_graphs: a model's training calls are compiled, and each pass is launched as one CUDA graph.

A graph writes its results to the same memory at each step, so the script gets copies. torch is told where a
step ends, as it would otherwise reuse the memory of gradients that are being accumulated.
"""

from __future__ import annotations

import functools

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gputui.speedups import NO_GPU
from gputui.speedups.compile import why_it_cannot_compile
from gputui.speedups.forward_wrapper import ForwardWrapper
from gputui.torch_tools.patching import never_compiled


def why_not(wrapper: ForwardWrapper) -> str | None:
    if wrapper.device_type != "cuda":
        return NO_GPU
    settings = getattr(vars(wrapper.model).get("dynamo_ctx"), "compiler_config", None) or {}
    if settings.get("triton.cudagraphs"):
        return "the script already uses it"
    return why_it_cannot_compile(wrapper)


def apply(wrapper: ForwardWrapper) -> None:
    wrapper.fast = torch.compile(wrapper.uncompiled()[0], mode="reduce-overhead")
    wrapper.is_compiled_here = True
    wrapper.output_changes.append(torch.clone)
    _mark_the_steps()


@functools.cache
def _mark_the_steps() -> None:
    def mark(*_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            torch.compiler.cudagraph_mark_step_begin()

    mark()  # Until the first mark, torch guesses.
    register_optimizer_step_post_hook(never_compiled(mark, with_callees=True))
