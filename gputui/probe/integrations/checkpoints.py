"""Saving with torch or safetensors, and loading with torch."""

from __future__ import annotations

import io
from types import ModuleType
from typing import Any

import torch

from gputui.probe.patches import attempt, call_after, loop, time_as, timed, wrap
from gputui.protocol.series import Phase


def hook_torch(serialization: ModuleType) -> None:
    wrap(serialization, "save", _save, also_in=torch)
    wrap(serialization, "_load", _load)
    call_after(torch.optim.Optimizer, "load_state_dict", loop.lengths.optimizer_restored, needed=False)


def hook_distributed(module: ModuleType) -> None:
    time_as(Phase.CHECKPOINT, module, "_save_state_dict")


def hook_safetensors(module: ModuleType) -> None:
    time_as(Phase.CHECKPOINT, module, "save_file")


def _save(original: Any) -> Any:
    to_a_file = timed(Phase.CHECKPOINT, original)

    def save(*arguments: Any, **options: Any) -> Any:
        # Pickling a tensor saves it to memory.
        is_in_memory = len(arguments) > 1 and isinstance(arguments[1], io.BytesIO)
        return (original if is_in_memory else to_a_file)(*arguments, **options)

    return save


def _load(original: Any) -> Any:
    def load(*arguments: Any, **options: Any) -> Any:
        loaded = original(*arguments, **options)
        attempt(loop.lengths.checkpoint_loaded, loaded)
        return loaded

    return load
