"""Measures what a larger batch would save the GPU, by running the model on a real one's rows, repeated.

That spoils the gradients, so it comes last in a trial.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from gputui.probe.trial.pacing.step_profile import busy_ms, profiling
from gputui.protocol.speedups import SpeedUp
from gputui.protocol.trials import LargerBatch
from gputui.speedups.applier import Applier
from gputui.speedups.check.values import Flat, flatten, flatten_arguments
from gputui.torch_private.profiling import kernels_of

_FACTORS = range(8, 1, -1)
"""How many of a step's passes to make one. The first that fits in memory is taken."""


class _Call(NamedTuple):
    inputs: Flat
    autocast: torch.dtype | None


def measure(
    applier: Applier, rows: int, passes_made: Callable[[], int]
) -> Generator[None, None, LargerBatch | None]:
    """`rows` is the size of the loader's batches. A `yield` lets the script make a step."""
    models = [model for model in applier.models if any(weight.requires_grad for weight in model.parameters())]
    if len(models) != 1:
        return None
    (model,), calls = models, []

    def note(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
            calls.append(_Call(flatten_arguments(args, kwargs), autocast))

    applier.board.paused |= {SpeedUp.REPLAY, SpeedUp.COMPILE}  # Either would set up anew for each shape.
    passes_before = passes_made()
    with model.register_forward_pre_hook(note, with_kwargs=True):
        yield
    passes = passes_made() - passes_before
    # A model that is called twice for one pass, or whose first axis is not the batch, is not understood.
    if len(calls) != passes or not all(_rows_of(call.inputs) == rows for call in calls):
        return None
    applier.release_graphs()
    for factor in [size for size in _FACTORS if passes % size == 0] if passes > 1 else [2]:
        with suppress(torch.OutOfMemoryError):
            return _measure(model, calls, rows, factor)
        torch.cuda.empty_cache()
    return None


def _rows_of(inputs: Flat) -> int | None:
    return next((len(tensor) for tensor in inputs.tensors if tensor.dim()), None)


def _measure(model: Module, calls: list[_Call], rows: int, factor: int) -> LargerBatch:
    """A collator pads a batch to its longest row, so the largest of the calls is the one to repeat."""
    merged = calls[:factor]
    largest = max(merged, key=lambda call: call.inputs.size)
    tensors = [
        torch.cat([tensor] * factor) if tensor.dim() and len(tensor) == rows else tensor
        for tensor in largest.inputs.tensors
    ]
    apart_ms = _gpu_ms(model, merged) * factor / len(merged)
    together_ms = _gpu_ms(model, [largest._replace(inputs=Flat(largest.inputs.layout, tensors))])
    peak_gb = torch.cuda.max_memory_allocated() / 1e9
    return LargerBatch(rows, len(calls), factor, together_ms / apart_ms, peak_gb)


def _gpu_ms(model: Module, calls: list[_Call]) -> float:
    for call in calls:  # The first time, a new shape is set up and checked.
        _run(model, call)
    torch.cuda.reset_peak_memory_stats()
    with profiling(torch.device("cuda")) as profile:
        for call in calls:
            _run(model, call)
    return busy_ms(kernels_of(profile))


def _run(model: Module, call: _Call) -> None:
    args, kwargs = call.inputs.rebuilt([tensor.detach() for tensor in call.inputs.tensors])
    with torch.enable_grad(), torch.autocast("cuda", call.autocast, enabled=call.autocast is not None):
        outputs = [tensor for tensor in flatten(model(*args, **kwargs)).tensors if tensor.requires_grad]
    ends: list[Tensor] = [output for output in outputs if not output.dim()][:1] or outputs
    torch.autograd.backward(ends, [torch.ones_like(end) for end in ends])
