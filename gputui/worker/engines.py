"""The ways to run a step: eager, captured as a CUDA graph, or compiled and then captured."""

import torch

from gputui.capture.graphs import GraphPool
from gputui.config.run_config import Config
from gputui.probe.core.steps.clock import StepClock
from gputui.probe.transport.failure import is_out_of_memory
from gputui.probe.transport.sender import Sender
from gputui.protocol.facts import Facts
from gputui.protocol.failures import one_line
from gputui.protocol.notices import Topic
from gputui.protocol.requests import WHOLE_RUN_KINDS
from gputui.protocol.series import Phase
from gputui.protocol.stages import StageName
from gputui.torch_tools.syncs import Syncs
from gputui.worker.step import Outputs, TrainingStep
from gputui.workloads.base import Batch, CannotRun

WARMUP_STEPS = 3
_NEXT_PHASE = {Phase.FORWARD: Phase.BACKWARD, Phase.BACKWARD: Phase.OPTIMIZER}

GRAPH_COPIES = 2
"""How many graphs take turns. A replay overwrites its timing events, so one runs while the other is read."""


def check_available(config: Config, device: torch.device) -> None:
    if config.params.get("engine") == "graph" and device.type != "cuda":
        raise CannotRun(
            "no_gpu", f"engine=graph needs a CUDA GPU, and this run is on {device.type}. Set engine=auto."
        )


class Engine:
    """Runs each step in the way that the preset asks for. Warm-up steps train too, and are only not timed."""

    def __init__(self, config: Config, step: TrainingStep, device: torch.device, sender: Sender) -> None:
        # These profilers follow each module, and cannot see into a graph.
        name = "eager" if config.profile.kind in WHOLE_RUN_KINDS else config.params["engine"]
        self._name = name
        self._step = step
        self._sender = sender
        self._capture = device.type == "cuda" and name != "eager"
        self._captured: CapturedStep | None = None
        self._syncs = Syncs()
        self.untimed_steps = WARMUP_STEPS
        if device.type == "cuda":
            # Set it for every engine, so that they all run the same kernels and give the same losses.
            for group in step.optimizer.param_groups:
                if "capturable" in group:
                    group["capturable"] = True
        if name == "compile":
            step.compile(autotune=config.params.get("autotune", False))
        sender.facts(Facts(engine="compile" if name == "compile" else "graph" if self._capture else "eager"))
        if self._capture and config.nproc:
            self._fall_back("gputui does not capture DDP's communication")
        elif self._capture and (config.steps or 0) <= WARMUP_STEPS:
            self._fall_back(f"the run ends within its {WARMUP_STEPS} warm-up steps")

    def run(self, batch: Batch, clock: StepClock) -> Outputs:
        number = clock.steps + 1
        if number == 1:
            self._sender.stage(StageName.COMPILING if self._name == "compile" else StageName.WARMING_UP)
        if number == WARMUP_STEPS + 1:
            if self._capture:
                self._sender.stage(StageName.CAPTURING, "the step as a CUDA graph")
                self._try_capture(batch)
            self._sender.stage(StageName.TRAINING)
        if self._captured:
            return self._captured.replay(batch, clock)
        clock.mark(Phase.DATA, then=Phase.FORWARD)
        if self._capture and number == WARMUP_STEPS:
            self._syncs.start()
        try:
            return self._step(batch, lambda phase: clock.mark(phase, then=_NEXT_PHASE.get(phase, "")))
        finally:
            self._syncs.stop()

    def _try_capture(self, batch: Batch) -> None:
        # A graph's first launch uploads it, so that step is not timed.
        self.untimed_steps += GRAPH_COPIES
        try:
            if line := next(iter(self._syncs.lines), None):
                raise RuntimeError(f"the step waits for the GPU at {line}, so it cannot be captured")
            self._captured = CapturedStep(self._step, batch)
        except RuntimeError as error:
            if self._name == "graph":
                raise
            why = "there was no memory for it" if is_out_of_memory(error) else one_line(error)
            self._fall_back(why.removeprefix("RuntimeError: ").rstrip("."))

    def _fall_back(self, why: str) -> None:
        self._capture = False
        if self._name == "compile":
            self._sender.notice(
                Topic.ENGINE_FALLBACK, f"The step is compiled but not captured as a graph: {why}."
            )
        else:
            self._sender.facts(Facts(engine="eager"))
            self._sender.notice(Topic.ENGINE_FALLBACK, f"The engine fell back from graph to eager: {why}.")


class CapturedStep:
    def __init__(self, step: TrainingStep, batch: Batch) -> None:
        self._inputs = tuple(tensor.clone() for tensor in batch)
        self._replays = 0
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        pool = GraphPool(torch.device("cuda"))  # The copies never run at once, so they share their memory.
        self._graphs = [_Graph(step, self._inputs, pool) for _ in range(GRAPH_COPIES)]

    def replay(self, batch: Batch, clock: StepClock) -> Outputs:
        for static, tensor in zip(self._inputs, batch, strict=True):
            if static.shape != tensor.shape:
                raise ValueError(
                    f"a batch of shape {tuple(tensor.shape)} followed one of {tuple(static.shape)}, "
                    "and a graph needs the same shapes each step; set engine=eager"
                )
            static.copy_(tensor, non_blocking=True)
        clock.mark(Phase.DATA, then="graph replay")
        graph = self._graphs[self._replays % GRAPH_COPIES]
        self._replays += 1
        graph.graph.replay()
        for phase, event in graph.marks:
            clock.mark(phase, event)
        return graph.outputs


class _Graph:
    def __init__(self, step: TrainingStep, inputs: Batch, pool: GraphPool) -> None:
        self.marks: list[tuple[Phase, torch.cuda.Event]] = []
        try:
            self.graph, self.outputs = pool.capture(lambda: step(inputs, self._mark))
        except Exception:
            step.optimizer.zero_grad(set_to_none=True)
            raise

    def _mark(self, phase: Phase) -> None:
        try:
            event = torch.cuda.Event(enable_timing=True, external=True)
            event.record()
        except (TypeError, RuntimeError):
            return  # An older torch, or ROCm, cannot time the inside of a graph, so the step has no split.
        self.marks.append((phase, event))
