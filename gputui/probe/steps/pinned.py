"""Copies to the host that do not wait for the device, into memory that is never freed.

After a device-side assert every CUDA call fails, and torch aborts a process that frees pinned memory then.
The script would lose its own exit handlers and its exit code. So the buffers are kept, and used again.
"""

from __future__ import annotations

import ctypes
import weakref
from collections import defaultdict

import torch

_SMALLEST_BYTES = 512
_spare: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
"""By their size in bytes."""


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Queues the copy. Read it, and let go of it, only once the device has reached a later event."""
    if not tensor.is_cuda:
        return tensor.to("cpu", non_blocking=True, copy=True)
    size = max(1 << tensor.nbytes.bit_length(), _SMALLEST_BYTES)
    spare = _spare[size]
    buffer = spare.pop() if spare else _new_buffer(size)
    copy = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
    weakref.finalize(copy, spare.append, buffer).atexit = False
    copy.copy_(tensor.detach(), non_blocking=True)
    return copy


def _new_buffer(size_bytes: int) -> torch.Tensor:
    with torch.inference_mode(False):
        buffer = torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer))  # It must outlast the interpreter's shutdown too.
    return buffer
