"""tf32: fp32 matrix products on the tensor cores, with their inputs rounded to 10 bits of mantissa."""

from __future__ import annotations

import torch

from gputui.speedups import NO_GPU
from gputui.torch_tools.device import has_fp32, is_before_ampere, on_cuda, uses_tf32


def why_not(weights: list[torch.Tensor]) -> str | None:
    if not on_cuda(weights):
        return NO_GPU
    if is_before_ampere(weights):
        return "this card has no TF32"
    if not has_fp32(weights):
        return "its weights are not in fp32"
    return "the script already uses it" if uses_tf32() else None


def apply(weights: list[torch.Tensor]) -> None:
    torch.set_float32_matmul_precision("high")
