"""tf32 and cudnn_benchmark, which are switches for the whole process. The weights show whether they matter.

tf32 runs fp32 matrix products on the tensor cores, with their inputs rounded to 10 bits of mantissa. With
cudnn_benchmark, cuDNN times its algorithms for each new shape of a convolution, and keeps the fastest.
"""

from __future__ import annotations

import torch

from gputui.protocol.speedups import SpeedUp
from gputui.speedups import NO_GPU
from gputui.speedups.switchboard import Switchboard
from gputui.torch_tools.device import has_fp32, is_before_ampere, on_cuda, uses_tf32

SPEEDUPS = frozenset({SpeedUp.TF32, SpeedUp.CUDNN_BENCHMARK})


def apply(weights: list[torch.Tensor], board: Switchboard) -> None:
    if board.fits(SpeedUp.TF32, _why_no_tf32(weights)) and board.is_on(SpeedUp.TF32):
        torch.set_float32_matmul_precision("high")
        board.use(SpeedUp.TF32)
    if board.fits(SpeedUp.CUDNN_BENCHMARK, _why_no_benchmark(weights)) and board.is_on(
        SpeedUp.CUDNN_BENCHMARK
    ):
        torch.backends.cudnn.benchmark = True
        board.use(SpeedUp.CUDNN_BENCHMARK)


def _why_no_tf32(weights: list[torch.Tensor]) -> str | None:
    if not on_cuda(weights):
        return NO_GPU
    if is_before_ampere(weights):
        return "this card has no TF32"
    if not has_fp32(weights):
        return "its weights are not in fp32"
    return "the script already uses it" if uses_tf32() else None


def _why_no_benchmark(weights: list[torch.Tensor]) -> str | None:
    if not on_cuda(weights):
        return NO_GPU
    # A learnt position or class token also has three axes, but the first is 1.
    if not any(weight.dim() > 3 or (weight.dim() == 3 and len(weight) > 1) for weight in weights):
        return "it has no convolution"
    if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return "the script asks for results that repeat exactly"
    return "the script already uses it" if torch.backends.cudnn.benchmark else None
