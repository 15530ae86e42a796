"""Reading a script's tensors without changing them, and without making the host wait for a GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gputui.torch_private import core as private


def is_real(tensor: torch.Tensor) -> bool:
    """Whether it has values. A trial for shapes or for FLOPs runs on meta or fake tensors."""
    if type(tensor) is torch.nn.Parameter:
        return not tensor.is_meta
    return not (local(tensor).is_meta or private.is_fake(tensor))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that this process holds, inside a DTensor or one of torch.func's wrappers."""
    while private.is_wrapped_by_torch_func(tensor):
        tensor = private.unwrap_torch_func(tensor)
    plain: torch.Tensor = getattr(tensor, private.DTENSOR_SHARD, tensor)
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


def plain_values(tensor: torch.Tensor) -> torch.Tensor:
    """This process's values of any kind of tensor, with no graph and no subclass."""
    tensor = local(tensor)
    if hasattr(tensor, "trigger_wait"):  # The result of a collective. Only the device waits for it.
        tensor = tensor.trigger_wait()
    with private.outside_subclasses():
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


def parts_of(batch: object) -> Iterator[object]:
    """What a batch holds, out of its lists, tuples and dicts."""
    if isinstance(batch, (list, tuple, Mapping)):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from parts_of(part)
    else:
        yield batch
