"""bf16: a model's training calls run under autocast. The script gets fp32 back, for its loss."""

from __future__ import annotations

from typing import Any

import torch

from gputui.speedups.forward_wrapper import ForwardWrapper
from gputui.torch_tools.device import has_fp32, is_before_ampere


def why_not(wrapper: ForwardWrapper) -> str | None:
    if wrapper.device_type not in ("cpu", "cuda") or is_before_ampere(wrapper.weights):
        return "this device has no bf16"
    if not has_fp32(wrapper.weights):
        return "its weights are not in fp32"
    # Accelerate, and so Trainer, starts autocast inside `forward`.
    if torch.is_autocast_enabled(wrapper.device_type) or hasattr(wrapper.model, "_original_forward"):
        return "the script already uses autocast"
    return None


def apply(wrapper: ForwardWrapper) -> None:
    call, device_type = wrapper.fast, wrapper.device_type

    def in_bf16(*args: Any, **kwargs: Any) -> Any:
        # A new one for each call, as it holds the state to go back to, and a model may call itself. With its
        # cache, a weight that is first used under no_grad would get no gradient before torch 2.13.
        with torch.autocast(device_type, dtype=torch.bfloat16, cache_enabled=False):
            return call(*args, **kwargs)

    wrapper.fast = in_bf16
    wrapper.output_changes.append(lambda t: t.float() if t.dtype in (torch.bfloat16, torch.half) else t)
