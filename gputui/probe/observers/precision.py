"""Sends the precision that a script's layers run in, and counts the calls of modules in a few steps.

Where that count varies, as with episodes, so does the work, and a slow step is no fault.
"""

from __future__ import annotations

from types import FrameType, ModuleType

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from gputui.probe.core.observer import NEVER, Observer, ObserverContext, Turn
from gputui.probe.core.steps.tracker import WARMUP_STEPS
from gputui.protocol.facts import Facts
from gputui.protocol.series import StepSeries
from gputui.torch_private.core import DYNAMO_TRACER, weight_slots
from gputui.torch_tools.own_work import own_work
from gputui.torch_tools.patching import HookedCall
from gputui.torch_tools.process import in_data_worker

_GROWTH = 1.3
"""Counting slows a step a little, so the counted ones lie further and further apart."""
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PRODUCTS = ("linear", "matmul", "addmm", "conv1d", "conv2d", "conv3d")


class PrecisionWatch(Observer):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._count = self._recorded = 0
        self._precision: Facts | None = Facts()
        """What the first counted step shows, until that has been sent."""
        self._fp32_lead = 0
        """In that step, how many more of the layers' weights are in fp32 than in another type."""
        self._counted_step: int | None = None
        self._own_work = 0
        self._due_after: float = WARMUP_STEPS
        self._compiled_types: set[torch.dtype | None] = set()
        self.patches.when_imported(DYNAMO_TRACER, self._hook_dynamo)

    def next_needed_step(self) -> int:
        return NEVER

    def turn_ends(self, turn: Turn) -> None:
        if turn.is_hooked and self._counted_step == self.step:
            self.record(StepSeries.MODULE_CALLS, self._count - self._recorded)
            self._recorded = self._count

    def turn_ended(self, turn: Turn) -> None:
        if not turn.is_hooked:
            return
        if self._counted_step not in (None, self.step):
            self.ignore_module_calls()
            self._counted_step = None
            if self._precision is not None and own_work.count != self._own_work:  # A replay hides the layers.
                self._precision, self._fp32_lead = Facts(), 0
            elif self._precision is not None and self._count:
                in_fp32 = self._fp32_lead > 0 and not self._precision.autocasts
                self.recording.facts(self._precision._replace(computes_in_fp32=in_fp32))
                self._precision = None
        is_due = self._counted_step is None and turn.tracker.times_phases and self.step - 1 >= self._due_after
        if is_due and self.watch_module_calls():
            self._count = self._recorded = 0
            self._own_work = own_work.count
            self._counted_step = self.step
            self._due_after = self.recording.steps_made * _GROWTH

    def module_called(self, module: nn.Module, frame: FrameType) -> None:
        self._count += 1
        if self._precision is None:
            return
        for weight in weight_slots(module).values():
            if weight is not None and not is_lazy(weight) and weight.dim() > 1:
                self._fp32_lead += weight.numel() if weight.dtype == torch.float32 else -weight.numel()
        weight = weight_slots(module).get("weight")
        convolves = isinstance(module, _CONVOLUTIONS) and weight is not None and weight.dtype == torch.float32
        self._precision = Facts(
            autocasts=self._precision.autocasts or torch.is_autocast_enabled(),
            fp32_convolutions=self._precision.fp32_convolutions or convolves,
        )

    def _hook_dynamo(self, module: ModuleType) -> None:
        self.patches.listen(
            module.OutputGraph, "call_user_compiler", before=self._graph_traced, in_compiler=True
        )

    def _graph_traced(self, call: HookedCall) -> None:
        """The calls of modules cannot be seen in compiled code, so its products show the precision."""
        nodes = call.argument(1, "gm").graph.nodes
        products = [node for node in nodes if getattr(node.target, "__name__", "") in _PRODUCTS]
        if products and not (call.instance.export or in_data_worker()):
            self._compiled_types.update(
                getattr(node.meta.get("example_value"), "dtype", None) for node in products
            )
            self.recording.facts(Facts(computes_in_fp32=self._compiled_types <= {torch.float32, None}))
