"""Taking a script's scalar tensors: as numbers on the CPU, and as copies on a GPU, to be read later."""

from __future__ import annotations

import torch

from gputui.probe.core.steps.readout import Scaled
from gputui.torch_private.core import set_grad_enabled
from gputui.torch_tools.tensors import plain_values, share_of


def keep(scalar: torch.Tensor, factor: float, gpu: torch.device | None) -> float | Scaled:
    """A floating-point scalar times a factor: as a float or, if `gpu` is in use, as a copy there.

    It has to be a copy, as the script may change the original before it is read.
    """
    if gpu is None or scalar.is_cpu:
        return float(scalar.item()) * factor
    # This takes the host less time than `detach` and `clone` do, and negation is exact.
    had_grad = torch.is_grad_enabled()
    try:
        set_grad_enabled(False)
        copy = scalar.neg()
    finally:
        set_grad_enabled(had_grad)
    return Scaled(copy.reshape(()).to(gpu) if copy.dim() or copy.device != gpu else copy, -factor)


def keep_logged(value: torch.Tensor, gpu: torch.device | None) -> float | Scaled:
    """`keep`, for any tensor with one element. Raises ValueError for another, or for one rank's share."""
    if value.numel() != 1 or share_of(value):
        raise ValueError("it is not one number")
    scalar = plain_values(value)
    return keep(scalar if scalar.is_floating_point() or scalar.is_cpu else scalar.float(), 1.0, gpu)
