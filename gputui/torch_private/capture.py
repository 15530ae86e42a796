"""For CUDA graphs."""

from __future__ import annotations

import torch
from torch import Tensor


def stop_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    torch._C._cuda_endAllocateToPool(device.index, pool)


def release_pool(device: torch.device, pool: tuple[int, int]) -> None:
    torch._C._cuda_releasePool(device.index, pool)


def without_ownership(tensor: Tensor) -> Tensor:
    """The same memory, in a tensor that does not keep the allocator from handing it out again."""
    owned = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owned.data_ptr(), tensor.device, owned.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
