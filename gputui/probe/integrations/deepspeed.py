"""DeepSpeed. Its engine scales the loss by itself, and calls the optimizer several times a step or never."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from gputui.probe.core.script.optimizers import STEP_CODES
from gputui.probe.integrations.base import Probe
from gputui.torch_tools.patching import AnyFunction, HookedCall


def hook(probe: Probe, module: ModuleType) -> None:
    engine = module.DeepSpeedEngine
    probe.patches.listen(engine, "__init__", after=partial(_engine_made, probe))
    probe.patches.wrap(engine, "backward", partial(_backward, probe))
    probe.patches.wrap(engine, "_take_model_step", partial(_update, probe))
    if hasattr(engine, "scale"):
        probe.patches.listen(engine, "scale", after=partial(_scaled, probe))


def _engine_made(probe: Probe, call: HookedCall) -> None:
    engine, layout = call.instance, probe.layout
    if engine.optimizer is None:  # It only runs inference, as for a reference model.
        return
    layout.averages_over(engine.dp_world_size)
    layout.holds_all_weights = False
    if engine.mpu is None:
        sizes = [
            (getattr(weight, "ds_numel", None) or weight.numel(), weight.requires_grad)
            for weight in engine.module.parameters()
        ]
        layout.parameters = sum(size for size, is_trained in sizes if is_trained)
        layout.total_parameters = sum(size for size, _ in sizes)


def _backward(probe: Probe, original: AnyFunction) -> AnyFunction:
    def declare(engine: Any, loss: Tensor, averages: bool) -> None:
        probe.loop.leave_fast_path()
        probe.loop.losses.declared = loss, 1 / engine.gradient_accumulation_steps() if averages else 1.0

    def backward(self: object, loss: Tensor, *arguments: Any, **options: Any) -> Any:
        probe.patches.run(declare, self, loss, options.get("scale_wrt_gas", True))
        try:
            return original(self, loss, *arguments, **options)
        finally:
            probe.loop.losses.declared = None

    return backward


def _scaled(probe: Probe, call: HookedCall) -> None:
    weight = 1 / call.instance.gradient_accumulation_steps()
    probe.loop.losses.scaled(call.argument(1, "loss"), call.result, None, weight)


def _update(probe: Probe, original: AnyFunction) -> AnyFunction:
    updates, run = probe.loop.updates, probe.patches.run

    def take_model_step(self: Any, *arguments: Any, **options: Any) -> Any:
        run(updates.starts, self.optimizer)
        result = original(self, *arguments, **options)
        run(updates.ended, self.optimizer, bool(getattr(self.optimizer, "overflow", False)))
        return result

    STEP_CODES.add(take_model_step.__code__)
    return take_model_step
