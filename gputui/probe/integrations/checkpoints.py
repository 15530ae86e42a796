"""The time that saving takes, with torch or safetensors."""

from __future__ import annotations

import io
from types import ModuleType
from typing import Any

import torch

from gputui.probe.integrations.base import Probe
from gputui.protocol.series import Phase
from gputui.torch_private.progress import SAVE_DISTRIBUTED
from gputui.torch_tools.patching import AnyFunction


def hook_torch(probe: Probe, serialization: ModuleType) -> None:
    def make(original: AnyFunction) -> AnyFunction:
        to_a_file = probe.timed(Phase.CHECKPOINT, original)

        def save(*arguments: Any, **options: Any) -> Any:
            # Pickling a tensor saves it to memory.
            is_in_memory = len(arguments) > 1 and isinstance(arguments[1], io.BytesIO)
            return (original if is_in_memory else to_a_file)(*arguments, **options)

        return save

    probe.patches.wrap(serialization, "save", make, also_in=torch)


def hook_distributed(probe: Probe, module: ModuleType) -> None:
    probe.time_as(Phase.CHECKPOINT, module, SAVE_DISTRIBUTED)


def hook_safetensors(probe: Probe, module: ModuleType) -> None:
    probe.time_as(Phase.CHECKPOINT, module, "save_file")
