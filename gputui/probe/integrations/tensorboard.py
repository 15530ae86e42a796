"""TensorBoard's SummaryWriter, from torch or from tensorboardX."""

from __future__ import annotations

import re
from types import ModuleType
from typing import Any

from gputui.probe import logged
from gputui.probe.patches import attempt, call_after, wrap
from gputui.protocol.metric_names import SPLITS, meaning_of
from gputui.protocol.reporters import Reporter

_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|dev|test)$")
_folders: set[str] = set()
"""Those of the writers that this process has made."""


def hook(module: ModuleType) -> None:
    call_after(module.SummaryWriter, "__init__", _note_folder, needed=False)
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


def _note_folder(writer: Any) -> None:
    _folders.add(_folder_of(writer))


def _take(writer: Any, tag: object, value: object) -> None:
    prefix = _prefix_for(_folder_of(writer)) if meaning_of(str(tag)).isdisjoint(SPLITS) else ""
    logged.take(Reporter.TENSORBOARD, {f"{prefix}{tag}": value})


def _folder_of(writer: Any) -> str:
    return str(getattr(writer, "log_dir", None) or getattr(writer, "logdir", "")).rstrip("/").lower()


def _prefix_for(folder: str) -> str:
    """A script may write the same tags to runs/train and to runs/val, so that TensorBoard overlays them."""
    found = _HELD_OUT.search(folder) if len(_folders) > 1 else None
    twins = [folder[: found.start()] + word for word in ("train", "training")] if found else []
    return f"{found[1]}/" if found and not _folders.isdisjoint(twins) else ""
