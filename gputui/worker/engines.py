"""The ways to run a step: eager, captured as a CUDA graph, or compiled and then captured."""

import torch

from gputui.config.run_config import Config
from gputui.probe.core.steps.clock import StepClock
from gputui.probe.transport.sender import Sender
from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic
from gputui.protocol.series import Phase
from gputui.protocol.stages import StageName
from gputui.torch_tools.syncs import Syncs
from gputui.worker.captured_step import GRAPH_COPIES, CapturedStep
from gputui.worker.ranks import Ranks
from gputui.worker.step import Outputs, TrainingStep
from gputui.workloads.base import Batch, CannotRun, engine_of, why_not_captured

WARMUP_STEPS = 3
_NEXT_PHASE = {Phase.FORWARD: Phase.BACKWARD, Phase.BACKWARD: Phase.OPTIMIZER}


def check_available(config: Config, device: torch.device) -> None:
    if config.params.get("engine") == "graph" and device.type != "cuda":
        raise CannotRun(
            "no_gpu", f"engine=graph needs a CUDA GPU, and this run is on {device.type}. Set engine=auto."
        )


class Engine:
    """Runs each step in the way that the preset asks for. Warm-up steps train too, and are only not timed."""

    def __init__(
        self, config: Config, step: TrainingStep, device: torch.device, sender: Sender, ranks: Ranks | None
    ) -> None:
        self._name = name = engine_of(config)
        self._ranks = ranks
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
        if self._capture and (config.steps or 0) <= WARMUP_STEPS:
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
        # DDP itself may wait for the GPU, and is no part of the graph.
        if self._capture and number == WARMUP_STEPS and not self._ranks:
            self._syncs.start()
        try:
            return self._step(batch, lambda phase: clock.mark(phase, then=_NEXT_PHASE.get(phase, "")))
        finally:
            self._syncs.stop()

    def _try_capture(self, batch: Batch) -> None:
        # A graph's first launch uploads it, so that step is not timed.
        self.untimed_steps += GRAPH_COPIES
        captured, why = None, None
        try:
            if line := next(iter(self._syncs.lines), None):
                raise RuntimeError(f"the step waits for the GPU at {line}, so it cannot be captured")
            captured = CapturedStep(self._step, batch, has_ranks=self._ranks is not None)
        except RuntimeError as error:
            if self._name == "graph":
                raise
            why = why_not_captured(error)
        if self._ranks and not self._ranks.agree_on(captured and captured.gradient_order):
            why = why or "another rank could not capture the same step"
        if why is None:
            self._captured = captured
        elif self._name == "graph":
            raise RuntimeError(why)
        else:
            self._fall_back(why)

    def _fall_back(self, why: str) -> None:
        self._capture = False
        if self._name == "compile":
            self._sender.notice(
                Topic.ENGINE_FALLBACK, f"The step is compiled but not captured as a graph: {why}."
            )
        else:
            self._sender.facts(Facts(engine="eager"))
            self._sender.notice(Topic.ENGINE_FALLBACK, f"The engine fell back from graph to eager: {why}.")
