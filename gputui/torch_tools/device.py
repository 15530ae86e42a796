"""What torch knows about a device, and about the weights on it."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from gputui.protocol.facts import Facts
from gputui.protocol.logged import SeriesName
from gputui.protocol.series import StepSeries


def describe(device: torch.device) -> dict[str, Any]:
    """The fields of a `device` record."""
    fields: dict[str, Any] = {
        "kind": device.type,
        "name": _cpu_name() if device.type == "cpu" else device.type.upper(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
        "host": platform.node(),
    }
    if read := getattr(torch.get_device_module(device), "get_device_properties", None):
        properties = read(device)
        fields |= {"name": properties.name, "memory_bytes": properties.total_memory}
        if device.type == "cuda":
            fields["compute_capability"] = f"{properties.major}.{properties.minor}"
            fields["uuid"] = card_uuid(device)
    return fields


def card_uuid(device: torch.device) -> str | None:
    """Only this finds the card in NVML, which orders cards differently and ignores CUDA_VISIBLE_DEVICES."""
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
    return f"GPU-{uuid}" if uuid else None


def describe_weights(weights: Iterable[torch.Tensor]) -> Facts:
    """How many weights a script trains, and whether most of them are matrices in fp32."""
    unique = set(weights)
    total = sum(weight.numel() for weight in unique)
    matrices = sum(weight.numel() for weight in unique if weight.dim() == 2 and weight.dtype == torch.float32)
    return Facts(parameters=total, fp32_matrices=2 * matrices > total, tf32=uses_tf32()) if total else Facts()


def uses_tf32() -> bool:
    """Whether fp32 matrix products may use a card's tensor cores."""
    if os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1":
        return True
    try:
        # From torch 2.9 on, the older way to ask raises once a script has used the newer way to set it.
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    except AttributeError:
        return bool(torch.backends.cuda.matmul.allow_tf32)


def memory_readings(device: torch.device) -> dict[SeriesName, float]:
    """The allocator's figures, where it has them. This asks nothing of the device itself."""
    # Several times faster than max_memory_allocated(), which flattens the whole dictionary.
    read = getattr(torch.get_device_module(device), "memory_stats_as_nested_dict", None)
    stats = read(device) if read else None
    if not stats:
        return {}
    allocated = stats["allocated_bytes"]["all"]
    readings: dict[SeriesName, float] = {
        StepSeries.PEAK_MEM_GB: allocated["peak"] / 1e9,
        StepSeries.ALLOCATED_GB: allocated["current"] / 1e9,
        StepSeries.RESERVED_GB: stats["reserved_bytes"]["all"]["current"] / 1e9,
    }
    if retries := stats.get("num_alloc_retries"):
        readings[StepSeries.ALLOC_RETRIES] = retries
    return readings


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def on_cuda(weights: list[torch.Tensor]) -> bool:
    return any(weight.is_cuda for weight in weights)


def is_before_ampere(weights: list[torch.Tensor]) -> bool:
    """Whether they lie on a card that has neither TF32 nor bf16."""
    devices = {weight.device for weight in weights if weight.is_cuda}
    return any(torch.cuda.get_device_capability(device) < (8, 0) for device in devices)


def has_fp32(weights: list[torch.Tensor]) -> bool:
    return any(weight.dtype == torch.float32 and weight.dim() > 1 for weight in weights)
