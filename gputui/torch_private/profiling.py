"""For the profilers and the figures on memory. Each is looked up only when it is used."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

# torch.profiler

PREPARE_TRACE = "_prepare_trace"
"""The method of autograd's profiler that every way of starting it goes through."""


def named_range(name: str) -> AbstractContextManager[None]:
    """Unlike `record_function`, it is no operator, and has no copy on the device."""
    return torch._C._profiler._RecordFunctionFast(name)


def stop_recording_operators() -> None:
    torch._C._autograd._enable_record_function(False)


class Kernel(NamedTuple):
    name: str
    start_ms: float
    """Since the profile began."""
    ms: float


def kernels_of(profile: Any) -> list[Kernel]:
    """With the copies. Making torch's own events of them takes a hundred times as long."""
    results = profile.kineto_results
    began_ns = results.trace_start_ns()
    return [
        Kernel(event.name(), (event.start_ns() - began_ns) / 1e6, event.duration_ns() / 1e6)
        for event in results.events()
        if event.device_type() != torch._C._autograd.DeviceType.CPU and not event.is_user_annotation()
    ]


def has_compiled() -> bool:
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(utils and utils.counters.get("stats"))


# The first NaN

DYNAMO = "torch._dynamo"
is_view: Callable[[Tensor], bool] = methodcaller("_is_view")
node_number: Callable[[Node], int] = methodcaller("_sequence_nr")


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def is_jit_tracing() -> bool:
    return torch._C._is_tracing()


def outside_function_modes() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


# Memory


def when_cuda_starts(function: Callable[[], None]) -> None:
    torch.cuda._lazy_call(function)


def observe_out_of_memory(observer: Callable[..., None]) -> None:
    torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined]


def record_allocations(most_events: int) -> None:
    torch.cuda.memory._record_memory_history(context="alloc", stacks="python", max_entries=most_events)


def memory_snapshot() -> dict[str, Any]:
    snapshot: dict[str, Any] = torch.cuda.memory._snapshot()
    return snapshot


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    return [tensor._indices(), tensor._values()]
