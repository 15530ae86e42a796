"""For the presets' worker."""

from importlib import import_module

import torch
from torch import Tensor


def import_dynamo() -> None:
    import_module("torch._dynamo")


def fp32_norms(tensors: list[Tensor]) -> list[Tensor]:
    """That of each tensor, with one kernel for all."""
    return list(torch._foreach_norm(tensors, 2, dtype=torch.float32))
