"""Reading a script's tensors without changing them, and without making the host wait for a GPU."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from gputui.probe.steps.plain import Scaled

_functorch, _set_grad_enabled = torch._C._functorch, torch._C._set_grad_enabled


def is_real(tensor: torch.Tensor) -> bool:
    """Whether it has values. A trial for shapes or for FLOPs runs on meta or fake tensors."""
    if type(tensor) is torch.nn.Parameter:
        return not tensor.is_meta
    return not (local(tensor).is_meta or is_fake(tensor))


def local(tensor: Any) -> torch.Tensor:
    """The plain tensor that this process holds, inside a DTensor or one of torch.func's wrappers."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    plain: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return plain


def share_of(tensor: Any) -> tuple[list[int], float] | None:
    """The ranks that a partial DTensor must be summed over, and the weight of this rank's values."""
    placements = getattr(tensor, "placements", ())
    split = [index for index, placement in enumerate(placements) if not placement.is_replicate()]
    if not split:
        return None
    mesh, weight = tensor.device_mesh, 1.0
    for index in split:
        reduction = getattr(placements[index], "reduce_op", "sum")
        if reduction not in ("sum", "avg"):
            raise ValueError(f"the ranks' values are combined by {reduction}")
        if reduction == "avg":
            weight /= mesh.size(index)
    where = [slice(None) if index in split else at for index, at in enumerate(mesh.get_coordinate())]
    return sorted(mesh.mesh[tuple(where)].flatten().tolist()), weight


def keep(scalar: torch.Tensor, factor: float, gpu: torch.device | None) -> float | Scaled:
    """A floating-point scalar times a factor: as a float or, if `gpu` is in use, as a copy there.

    It has to be a copy, as the script may change the original before it is read.
    """
    if gpu is None or scalar.is_cpu:
        return float(scalar.item()) * factor
    # This takes the host less time than `detach` and `clone` do, and negation is exact.
    had_grad = torch.is_grad_enabled()
    try:
        _set_grad_enabled(False)
        copy = scalar.neg()
    finally:
        _set_grad_enabled(had_grad)
    return Scaled(copy.reshape(()).to(gpu) if copy.dim() or copy.device != gpu else copy, -factor)


def keep_logged(value: torch.Tensor, gpu: torch.device | None) -> float | Scaled:
    """`keep`, for any tensor with one element. Raises ValueError for another, or for one rank's share."""
    if value.numel() != 1 or share_of(value):
        raise ValueError("it is not one number")
    scalar = plain_values(value)
    return keep(scalar if scalar.is_floating_point() or scalar.is_cpu else scalar.float(), 1.0, gpu)


def plain_values(tensor: Any) -> torch.Tensor:
    """This process's values of any kind of tensor, with no graph and no subclass."""
    tensor = local(tensor)
    if hasattr(tensor, "trigger_wait"):  # The result of a collective. Only the device waits for it.
        tensor = tensor.trigger_wait()
    with torch._C.DisableTorchFunctionSubclass():
        plain: torch.Tensor = tensor.detach()
    return plain


def weighted_sum(values: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    dtype = torch.promote_types(values.dtype, torch.float32)
    total: torch.Tensor = (values if weights is None else values.to(dtype) * weights).sum(dtype=dtype)
    return total


def worst(values: torch.Tensor) -> torch.Tensor:
    """A scalar that is not finite if any value is NaN or +inf. A mask's -inf is left out."""
    return values.amax().clamp_min(0) if values.numel() else values.new_zeros(())


def first_values(tensor: torch.Tensor, count: int = 4096) -> torch.Tensor:
    """A copy of some values, from the first rows."""
    values = torch.atleast_1d(plain_values(tensor))
    rows = max(count // max(math.prod(values.shape[1:]), 1), 1)
    sample: torch.Tensor = values[:rows].clone()
    return sample
