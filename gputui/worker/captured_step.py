"""A preset's training step as CUDA graphs."""

import torch
from torch.cuda import CUDAGraph

from gputui.capture.graphs import GraphPool, external_event
from gputui.probe.core.steps.clock import StepClock
from gputui.protocol.series import Phase
from gputui.worker.gradient_exchange import GradientExchange
from gputui.worker.step import Outputs, TrainingStep
from gputui.workloads.base import Batch

GRAPH_COPIES = 2
"""How many graphs take turns. A replay overwrites its timing events, so one runs while the other is read."""


class CapturedStep:
    def __init__(self, step: TrainingStep, batch: Batch, *, has_ranks: bool) -> None:
        self._inputs = tuple(tensor.clone() for tensor in batch)
        self._replays = 0
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        pool = GraphPool(torch.device("cuda"))  # The copies never run at once, so they share their memory.
        try:
            self._copies = [_Copy(step, self._inputs, pool, has_ranks) for _ in range(GRAPH_COPIES)]
        except Exception:
            step.optimizer.zero_grad(set_to_none=True)
            raise

    @property
    def gradient_order(self) -> list[list[int]]:
        return [copy.exchange.order for copy in self._copies if copy.exchange]

    def replay(self, batch: Batch, clock: StepClock) -> Outputs:
        for static, tensor in zip(self._inputs, batch, strict=True):
            if static.shape != tensor.shape:
                raise ValueError(
                    f"a batch of shape {tuple(tensor.shape)} followed one of {tuple(static.shape)}, "
                    "and a graph needs the same shapes each step; set engine=eager"
                )
            static.copy_(tensor, non_blocking=True)
        clock.mark(Phase.DATA, then="graph replay")
        copy = self._copies[self._replays % GRAPH_COPIES]
        self._replays += 1
        copy.replay()
        for phase, event in copy.marks:
            clock.mark(phase, event)
        return copy.outputs


class _Copy:
    """One graph, or with ranks two: the passes, and after the exchange of the gradients the update."""

    def __init__(self, step: TrainingStep, inputs: Batch, pool: GraphPool, has_ranks: bool) -> None:
        self.marks: list[tuple[Phase, torch.cuda.Event]] = []
        self.exchange = exchange = GradientExchange(step.parameters, pool) if has_ranks else None
        self._passes: CUDAGraph | None = None
        if exchange is None:
            self._last, self.outputs = pool.capture(lambda: step(inputs, self._mark))
            return

        def passes() -> Outputs:
            with exchange.gathering():
                return step.passes(step.local_objective, inputs, self._mark)

        self._passes, losses = pool.capture(passes)
        self._last, self.outputs = pool.capture(lambda: losses + step.update(self._mark))

    def replay(self) -> None:
        if self._passes and self.exchange:
            self._passes.replay()
            self.exchange.run()
        self._last.replay()

    def _mark(self, phase: Phase) -> None:
        if event := external_event(enable_timing=True):  # With none, the step has no split.
            self.marks.append((phase, event))
