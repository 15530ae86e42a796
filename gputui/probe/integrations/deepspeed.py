"""DeepSpeed. Its engine scales the loss by itself, and calls the optimizer several times a step or never."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from gputui.probe.patches import call_after, loop, report, wrap
from gputui.probe.steps.optimizers import STEP_CODES
from gputui.probe.watcher import watcher


def hook(module: ModuleType) -> None:
    engine = module.DeepSpeedEngine
    call_after(engine, "__init__", _engine_made)
    wrap(engine, "backward", _backward)
    wrap(engine, "_take_model_step", _update)
    if hasattr(engine, "scale"):
        wrap(engine, "scale", _scale)


def _engine_made(engine: Any) -> None:
    if engine.optimizer is None:  # It only runs inference, as for a reference model.
        return
    loop.figures.layout.averages_over(engine.dp_world_size)
    loop.figures.layout.holds_all_weights = False
    if engine.mpu is None:
        sizes = [
            (getattr(weight, "ds_numel", None) or weight.numel(), weight.requires_grad)
            for weight in engine.module.parameters()
        ]
        loop.figures.layout.parameters = sum(size for size, is_trained in sizes if is_trained)
        loop.figures.layout.total_parameters = sum(size for size, _ in sizes)


def _backward(original: Any) -> Any:
    def backward(self: Any, loss: Any, *arguments: Any, **options: Any) -> Any:
        report(_declare, self, loss, options.get("scale_wrt_gas", True))
        try:
            return original(self, loss, *arguments, **options)
        finally:
            loop.losses.declared = None

    return backward


def _declare(engine: Any, loss: Any, averages: bool) -> None:
    watcher.shortcut = None
    loop.losses.declared = loss, 1 / engine.gradient_accumulation_steps() if averages else 1.0


def _scale(original: Any) -> Any:
    def scale(self: Any, loss: Any) -> Any:
        scaled = original(self, loss)
        report(lambda: loop.losses.scaled(loss, scaled, None, 1 / self.gradient_accumulation_steps()))
        return scaled

    return scale


def _update(original: Any) -> Any:
    def take_model_step(self: Any, *arguments: Any, **options: Any) -> Any:
        report(loop.before_update, self.optimizer)
        result = original(self, *arguments, **options)
        report(loop.after_update, self.optimizer, bool(getattr(self.optimizer, "overflow", False)))
        return result

    STEP_CODES.add(take_model_step.__code__)
    return take_model_step
