"""Captures a function's kernels as a CUDA graph, and leaves CUDA usable if that fails."""

from __future__ import annotations

import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.cuda import CUDAGraph

from gputui.torch_private import capture as private

Result = TypeVar("Result")


class GraphPool:
    """Graphs that share their memory. A replay of one may overwrite whatever another has left there."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
        self.size_bytes = 0
        self._handle: Any = torch.cuda.graph_pool_handle()
        # torch ends a pool with its last graph. And the generator's part of a graph, which comes with the
        # first, must not be made in inference mode.
        with torch.inference_mode(False):
            self._anchor, _ = self.capture(lambda: torch.zeros(1, device=self.device))

    def capture(self, function: Callable[[], Result]) -> tuple[CUDAGraph, Result]:
        """Runs the function's Python, and none of its kernels. Each replay fills the tensors it returns."""
        graph, reserved_bytes = CUDAGraph(), torch.cuda.memory_reserved(self.device)
        with _on_a_stream_that_can_be_captured(self.device), without_garbage_collection():
            # In the default mode, a call from any other thread, as to pin a batch, would break the capture.
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                result = function()
            except BaseException:
                with suppress(RuntimeError):
                    self._end(graph)
                raise
            self._end(graph)
        self.size_bytes += max(torch.cuda.memory_reserved(self.device) - reserved_bytes, 0)
        return graph, result

    def lend(self, tensor: Tensor) -> Tensor:
        """A tensor of a graph's, in a form that lets the pool's later graphs use its memory too."""
        with torch.inference_mode(False):
            return private.without_ownership(tensor)

    def _end(self, graph: CUDAGraph) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That the graph is empty.
                graph.capture_end()
        except RuntimeError:
            self._recover()
            raise

    def _recover(self) -> None:
        """A capture that CUDA has refused leaves the allocator and the generator as if it went on."""
        with suppress(RuntimeError, AttributeError):
            private.stop_allocating_to_pool(self.device, self._handle)
            private.release_pool(self.device, self._handle)
        with suppress(RuntimeError):
            torch.zeros(1, device=self.device)  # Takes the error that CUDA has kept.
        graph = CUDAGraph()
        with suppress(RuntimeError):
            graph.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self.device)
            graph.capture_end()


def external_event(*, enable_timing: bool = False) -> torch.cuda.Event | None:
    """Records an event in the graph under capture, for use outside it. An older torch, or ROCm, cannot."""
    try:
        event = torch.cuda.Event(enable_timing=enable_timing, external=True)
        event.record()
    except (TypeError, RuntimeError):
        return None
    return event


@contextmanager
def _on_a_stream_that_can_be_captured(device: torch.device) -> Iterator[None]:
    current = torch.cuda.current_stream(device)
    stream = _side_stream(device) if current == torch.cuda.default_stream(device) else current
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield
    current.wait_stream(stream)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):  # cuBLAS gets its workspaces for a stream with its first products.
        square = torch.zeros(16, 16, device=device)
        torch.nn.functional.linear(square @ square, square, square[0])
    return stream


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For a capture, which destroying an old graph would break."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
