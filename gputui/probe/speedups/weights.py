"""What a list of weights shows."""

from __future__ import annotations

import torch

NO_GPU = "it does not train on an NVIDIA GPU"


def on_cuda(weights: list[torch.Tensor]) -> bool:
    return any(weight.is_cuda for weight in weights)


def is_before_ampere(weights: list[torch.Tensor]) -> bool:
    """Whether they lie on a card that has neither TF32 nor bf16."""
    devices = {weight.device for weight in weights if weight.is_cuda}
    return any(torch.cuda.get_device_capability(device) < (8, 0) for device in devices)


def has_fp32(weights: list[torch.Tensor]) -> bool:
    return any(weight.dtype == torch.float32 and weight.dim() > 1 for weight in weights)
