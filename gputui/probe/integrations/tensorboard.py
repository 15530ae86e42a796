"""TensorBoard's SummaryWriter, from torch or from tensorboardX."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from gputui.probe import logged
from gputui.probe.patches import attempt, wrap
from gputui.protocol.reporters import Reporter


def hook(module: ModuleType) -> None:
    wrap(module.SummaryWriter, "add_scalar", _adding("tag", "scalar_value"))
    wrap(module.SummaryWriter, "add_scalars", _adding("main_tag", "tag_scalar_dict"))


def _adding(*parameters: str) -> Any:
    def make(original: Any) -> Any:
        def add(self: Any, *arguments: Any, **options: Any) -> Any:
            result = original(self, *arguments, **options)
            given = {**options, **dict(zip(parameters, arguments))}
            tag, value = (given.get(name) for name in parameters)
            if tag != "hp_metric":  # Lightning's placeholder.
                attempt(logged.take, Reporter.TENSORBOARD, {str(tag): value})
            return result

        return add

    return make
