"""cudnn_benchmark: cuDNN times its algorithms for each new shape of a convolution, and keeps the fastest."""

from __future__ import annotations

import torch

from gputui.speedups import NO_GPU
from gputui.torch_tools.device import on_cuda


def why_not(weights: list[torch.Tensor]) -> str | None:
    if not on_cuda(weights):
        return NO_GPU
    # A learnt position or class token also has three axes, but the first is 1.
    if not any(weight.dim() > 3 or (weight.dim() == 3 and len(weight) > 1) for weight in weights):
        return "it has no convolution"
    if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return "the script asks for results that repeat exactly"
    return "the script already uses it" if torch.backends.cudnn.benchmark else None


def apply(weights: list[torch.Tensor]) -> None:
    torch.backends.cudnn.benchmark = True
