"""Which speed-ups work on what. They are applied in this order."""

from __future__ import annotations

from types import ModuleType

from gputui.protocol.speedups import SpeedUp
from gputui.speedups import bf16, channels_last, compile, cuda_graphs, cudnn_benchmark, fused_optimizer, tf32

FOR_WEIGHTS: dict[SpeedUp, ModuleType] = {SpeedUp.TF32: tf32, SpeedUp.CUDNN_BENCHMARK: cudnn_benchmark}
"""Switches for the whole process. The weights show whether they would matter."""
FOR_OPTIMIZERS: dict[SpeedUp, ModuleType] = {SpeedUp.FUSED_OPTIMIZER: fused_optimizer}
FOR_MODELS: dict[SpeedUp, ModuleType] = {
    SpeedUp.CUDA_GRAPHS: cuda_graphs,
    SpeedUp.COMPILE: compile,
    SpeedUp.BF16: bf16,
    SpeedUp.CHANNELS_LAST: channels_last,
}
"""Each wraps the calls that those before it have made."""
