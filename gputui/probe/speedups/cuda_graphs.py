"""cuda_graphs: a model's training calls are compiled, and each pass is launched as one CUDA graph.

A graph writes its results to the same memory at each step, so the script gets copies. torch is told where a
step ends, as it would otherwise reuse the memory of gradients that are being accumulated.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gputui.probe.patches import never_compiled
from gputui.probe.speedups.compile import why_it_cannot_compile
from gputui.probe.speedups.lines import TREE_MAP, ModelLines, for_each_output
from gputui.probe.speedups.route import Route
from gputui.probe.speedups.weights import NO_GPU


def why_not(route: Route) -> str | None:
    if route.device_type != "cuda":
        return NO_GPU
    settings = getattr(vars(route.model).get("dynamo_ctx"), "compiler_config", None) or {}
    if settings.get("triton.cudagraphs"):
        return "the script already uses it"
    return why_it_cannot_compile(route)


def apply(route: Route) -> None:
    route.fast, route.is_compiled_here = torch.compile(route.uncompiled()[0], mode="reduce-overhead"), True
    route.output_changes.append(torch.clone)
    _mark_the_steps()


def by_hand(route: Route) -> ModelLines:
    return ModelLines(
        once=[
            TREE_MAP,
            "from torch.optim.optimizer import register_optimizer_step_post_hook",
            "torch.compiler.cudagraph_mark_step_begin()",
            "register_optimizer_step_post_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())",
        ],
        setup=[f'fast = torch.compile({route.uncompiled()[1]}, mode="reduce-overhead")'],
        after=[for_each_output("torch.clone")],
    )


@functools.cache
def _mark_the_steps() -> None:
    def mark(*_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            torch.compiler.cudagraph_mark_step_begin()

    mark()  # Until the first mark, torch guesses.
    register_optimizer_step_post_hook(never_compiled(mark, with_callees=True))
