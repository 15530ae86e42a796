"""The interface between the worker and a workload, and the helpers that workloads share."""

import sysconfig
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from gputui.config.run_config import Config
from gputui.probe.core.steps.clock import StepClock
from gputui.probe.transport.failure import is_out_of_memory
from gputui.probe.transport.sender import Sender, StepValues
from gputui.protocol.failures import one_line
from gputui.protocol.notices import Topic
from gputui.protocol.requests import WHOLE_RUN_KINDS

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

Batch = tuple[Tensor, ...]
Loss = Callable[..., Tensor | Mapping[str, Tensor]]
Compiler = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


def dtype_name(dtype: torch.dtype) -> str:
    """The name that presets use, such as bf16, or else torch's own."""
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype))


def engine_of(config: Config) -> str:
    """Some profilers follow each module, and cannot see into a graph."""
    return "eager" if config.profile.kind in WHOLE_RUN_KINDS else str(config.params["engine"])


def why_not_captured(error: Exception) -> str:
    why = "there was no memory for it" if is_out_of_memory(error) else one_line(error)
    return why.removeprefix("RuntimeError: ").rstrip(".")


class CannotRun(Exception):
    """An expected reason not to run. Its message is all that the user needs, so it gets no traceback."""

    def __init__(self, kind: Literal["no_gpu", "model", "oom"], message: str) -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True)
class Context:
    device: torch.device
    sender: Sender
    config: Config

    def usable_dtype(self, name: str, instead: str = "fp32") -> str:
        """The dtype asked for, except for bf16 on a card from before Ampere."""
        nvidia = self.device.type == "cuda" and torch.version.cuda is not None
        if name == "bf16" and nvidia and torch.cuda.get_device_capability(self.device) < (8, 0):
            self.sender.notice(
                Topic.DTYPE_FALLBACK, f"This card has no bf16 tensor cores, so the run uses {instead}."
            )
            return instead
        return name


@dataclass(frozen=True, kw_only=True)
class Training:
    """A model, its data and its loss. The worker owns the loop."""

    model: nn.Module
    batch: Callable[[], Tensor | Sequence[Tensor]]
    """The next batch. A captured graph needs the same shapes each time."""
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
    flops_per_step: float | None = None
    unused_parameters: bool = False
    """Whether some parameters get no gradient, which DDP has to be told."""
    compile_parts: Callable[[Compiler], None] | None = None
    """Applies the compiler that it is given piece by piece, where that is quicker than all at once."""
    readings: Callable[[], StepValues] = dict
    """More series for each step, from numbers that are already on the host."""


class Benchmark(Protocol):
    """A workload that does not train. The worker calls `step` the number of times asked for."""

    def step(self, clock: StepClock) -> None:
        """Does one step, and ends it on the clock."""


def adamw(parameters: Iterable[Tensor], lr: float, **options: Any) -> torch.optim.Optimizer:
    """A fused AdamW, whose update is a few kernels however many tensors there are."""
    return torch.optim.AdamW(parameters, lr=lr, fused=True, **options)


def source_bytes(at_least: int) -> Tensor:
    """Text that every machine has: the source of Python's standard library."""
    folder = Path(sysconfig.get_path("stdlib"))
    text = bytearray().join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    if len(text) < at_least:
        raise CannotRun(
            "model", f"{folder} holds {len(text):,} bytes of source, and {at_least:,} are needed."
        )
    return torch.frombuffer(text, dtype=torch.uint8)
