"""A whole training step as a CUDA graph."""

from contextlib import suppress
from typing import Any

import torch

from gputui.probe.core.steps.clock import StepClock
from gputui.protocol.series import Phase
from gputui.torch_private.presets import stop_allocating_to_pool
from gputui.worker.step import Outputs, TrainingStep
from gputui.workloads.base import Batch

COPIES = 2
"""How many graphs take turns. A replay overwrites its timing events, so one runs while the other is read."""


class CapturedStep:
    def __init__(self, step: TrainingStep, batch: Batch) -> None:
        self._inputs = tuple(tensor.clone() for tensor in batch)
        self._turn = 0
        # The copies never run at once, so they share their memory.
        pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._graphs = [_Graph(step, self._inputs, pool) for _ in range(COPIES)]

    def replay(self, batch: Batch, clock: StepClock) -> Outputs:
        for static, tensor in zip(self._inputs, batch, strict=True):
            if static.shape != tensor.shape:
                raise ValueError(
                    f"a batch of shape {tuple(tensor.shape)} followed one of {tuple(static.shape)}, "
                    "and a graph needs the same shapes each step; set engine=eager"
                )
            static.copy_(tensor, non_blocking=True)
        clock.mark(Phase.DATA, then="graph replay")
        graph = self._graphs[self._turn % COPIES]
        self._turn += 1
        graph.graph.replay()
        for phase, event in graph.marks:
            clock.mark(phase, event)
        return graph.outputs


class _Graph:
    def __init__(self, step: TrainingStep, inputs: Batch, pool: Any) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.marks: list[tuple[Phase, torch.cuda.Event]] = []
        self.graph.capture_begin(pool)
        try:
            try:
                self.outputs = step(inputs, self._mark)
            except BaseException:
                with suppress(RuntimeError):
                    self.graph.capture_end()
                raise
            self.graph.capture_end()
        except Exception:
            step.optimizer.zero_grad(set_to_none=True)
            _recover(pool)
            raise

    def _mark(self, phase: Phase) -> None:
        try:
            event = torch.cuda.Event(enable_timing=True, external=True)
            event.record()
        except (TypeError, RuntimeError):
            return  # An older torch, or ROCm, cannot time the inside of a graph, so the step has no split.
        self.marks.append((phase, event))


def _recover(pool: Any) -> None:
    """Cleans up after a failed capture, which leaves the allocator and the generator as if it went on."""
    with suppress(RuntimeError, AttributeError):
        stop_allocating_to_pool(pool)
    with suppress(RuntimeError):
        torch.zeros(1, device="cuda")  # Takes the error that CUDA has kept.
    with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(1, device="cuda")
