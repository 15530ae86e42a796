"""What a workload is given, and what it hands to the worker."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gputui.probe.sender import Sender

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

Batch = tuple[Tensor, ...]
Loss = Callable[..., Tensor | Mapping[str, Tensor]]


class CannotRun(Exception):
    """An expected reason not to run. Its message is all that the user needs, so it gets no traceback."""

    def __init__(self, kind: Literal["no_gpu", "model"], message: str) -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True)
class Context:
    device: torch.device
    report: Sender

    def usable_dtype(self, name: str) -> str:
        """The dtype asked for, except for bf16 on a card from before Ampere."""
        nvidia = self.device.type == "cuda" and torch.version.cuda is not None
        if name == "bf16" and nvidia and torch.cuda.get_device_capability(self.device) < (8, 0):
            self.report.notice("dtype", "This card has no bf16 tensor cores, so the run uses fp32.")
            return "fp32"
        return name


@dataclass(frozen=True, kw_only=True)
class Training:
    """A model, its data and its loss. The worker owns the loop."""

    model: nn.Module
    batch: Callable[[], Batch]
    """The next batch, on the device, in the same shapes each time."""
    loss: Loss
    """`loss(model, *batch)` gives a scalar, or named scalars of which "loss" is trained on."""
    optimizer: torch.optim.Optimizer
    autocast: torch.dtype | None = None
    channels: Mapping[str, float] = field(default_factory=dict)
    """The names in the loss's result that are parts of it, and the weight of each."""
    cpu_loss: Loss | None = None
    """Replaces `loss` for the check against the CPU, if that holds values computed on the device."""
    items_per_step: int | None = None
    item: str = "samples"


def adamw(parameters: Iterable[Tensor], lr: float, **options: Any) -> torch.optim.Optimizer:
    """Fused, so that an update is a few kernels however many tensors there are."""
    return torch.optim.AdamW(parameters, lr=lr, fused=True, **options)
