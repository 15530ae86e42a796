"""bf16: a model's training calls run under autocast. The script gets fp32 back, for its loss."""

from __future__ import annotations

from typing import Any

import torch

from gputui.protocol.speedups import SpeedUp
from gputui.speedups.check.values import Flat, changed
from gputui.speedups.models.change import ModelChange
from gputui.torch_tools.device import has_fp32, is_before_ampere
from gputui.torch_tools.patching import AnyFunction


class Bf16(ModelChange):
    speedup = SpeedUp.BF16
    may_draw_otherwise = lowers_the_precision = True

    def why_not(self, inputs: Flat) -> str | None:
        weights: list[torch.Tensor] = list(self.subject.model.parameters())
        if self.subject.device.type not in ("cpu", "cuda") or is_before_ampere(weights):
            return "this device has no bf16"
        if not has_fp32(weights):
            return "its weights are not in fp32"
        if self.subject.footprint.autocast_types or torch.is_autocast_enabled(self.subject.device.type):
            return "the script already uses autocast"
        return None

    def wrapped(self, call: AnyFunction) -> AnyFunction:
        device_type = self.subject.device.type

        def in_bf16(*args: Any, **kwargs: Any) -> Any:
            # A new one for each call, as it holds the state to go back to. With its cache, a weight that is
            # first used under no_grad would get no gradient before torch 2.13.
            with torch.autocast(device_type, dtype=torch.bfloat16, cache_enabled=False):
                output = call(*args, **kwargs)
            return changed(output, lambda t: t.float() if t.dtype in (torch.bfloat16, torch.half) else t)

        return in_bf16
