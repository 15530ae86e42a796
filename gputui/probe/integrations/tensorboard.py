"""TensorBoard's SummaryWriter, from torch or from tensorboardX."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from types import ModuleType
from typing import Any

from gputui.probe import logged
from gputui.probe.patches import attempt, wrap
from gputui.protocol.metric_names import is_held_out
from gputui.protocol.reporters import Reporter

_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|dev|test)$", re.IGNORECASE)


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
                attempt(_take, self, tag, value)
            return result

        return add

    return make


def _take(writer: Any, tag: object, value: object) -> None:
    folder = getattr(writer, "log_dir", None) or getattr(writer, "logdir", "")
    prefix = "" if is_held_out(str(tag)) else _prefix_for(str(folder))
    logged.take(Reporter.TENSORBOARD, {f"{prefix}{tag}": value})


@lru_cache(maxsize=64)
def _prefix_for(folder: str) -> str:
    """A script may write the same tags to runs/train and to runs/val, so that TensorBoard overlays them."""
    folder = folder.rstrip("/")
    found = _HELD_OUT.search(folder)
    twins = [folder[: found.start()] + word for word in ("train", "training", "Train")] if found else []
    return f"{found[1].lower()}/" if found and any(map(os.path.isdir, twins)) else ""
