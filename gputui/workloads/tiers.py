"""Activation offloading for `hrm`: tensors saved for the backward pass wait in pinned host memory.

A block's activations leave on a side stream while the next block runs, and come back while the block after
it runs its backward pass. So the device holds two blocks' worth, and the last two never leave.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gputui.probe.transport.sender import StepValues
from gputui.protocol.series import StepSeries

RESIDENT_BLOCKS = 2


@dataclass
class _Storage:
    """The bytes behind one or more saved tensors, which move together."""

    on_device: Tensor | None
    on_host: Tensor | None = None


@dataclass
class _Block:
    index: int
    storages: list[_Storage] = field(default_factory=list)
    copied: "torch.cuda.Event | None" = None
    size_bytes: int = 0
    is_offloaded: bool = False


@dataclass
class _SavedTensor:
    block: _Block
    storage: _Storage
    dtype: torch.dtype
    layout: tuple[torch.Size, tuple[int, ...], int]


class Tiers:
    def __init__(self, device: torch.device, blocks: int) -> None:
        self._device = device
        self._block_count = blocks
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # Kept from step to step: pinning is slow, and a captured graph needs fixed addresses.
        self._host_buffers: dict[tuple[int, int], Tensor] = {}
        self._blocks: list[_Block] = []

    def readings(self) -> StepValues:
        sizes = [block.size_bytes / 1e9 for block in self._blocks]
        host_gb = sum(sizes[:-RESIDENT_BLOCKS])
        return {
            StepSeries.DEVICE_TIER_GB: sum(sizes) - host_gb,
            StepSeries.HOST_TIER_GB: host_gb,
            StepSeries.MOVED_GB: 2 * host_gb,
        }

    @contextmanager
    def block(self, resident: list[Tensor]) -> Iterator[None]:
        """Wraps a block's forward pass. Its weights are in `resident`, as moving them would free nothing."""
        if len(self._blocks) == self._block_count:
            self._blocks = []
        block = _Block(len(self._blocks))
        self._blocks.append(block)
        resident_addresses = {tensor.untyped_storage().data_ptr() for tensor in resident}
        seen: dict[int, _Storage] = {}

        def pack(tensor: Tensor) -> Tensor | _SavedTensor:
            raw = tensor.untyped_storage()
            if (
                raw.data_ptr() in resident_addresses
                or tensor.device.type != self._device.type
                or not tensor.dim()
            ):
                return tensor.detach()
            if raw.data_ptr() not in seen:
                whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(raw)
                seen[raw.data_ptr()] = _Storage(whole)
                block.size_bytes += len(whole)
            layout = tensor.size(), tensor.stride(), int(tensor.storage_offset())
            return _SavedTensor(block, seen[raw.data_ptr()], tensor.dtype, layout)

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            yield
        if block.index < self._block_count - RESIDENT_BLOCKS:
            block.storages = list(seen.values())
            self._offload(block)
        seen.clear()
        if block.index:
            self._release(self._blocks[block.index - 1])

    def _unpack(self, saved: Tensor | _SavedTensor) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        block = saved.block
        self._prefetch(block)
        self._wait(block)
        if block.index:
            self._prefetch(self._blocks[block.index - 1])
        assert saved.storage.on_device is not None
        return saved.storage.on_device.view(saved.dtype).as_strided(*saved.layout)

    def _offload(self, block: _Block) -> None:
        with self._copying(block):
            for slot, storage in enumerate(block.storages):
                assert storage.on_device is not None
                buffer = self._host_buffers.get((block.index, slot))
                if buffer is None or buffer.shape != storage.on_device.shape:
                    buffer = torch.empty(
                        len(storage.on_device), dtype=torch.uint8, pin_memory=bool(self._stream)
                    )
                    self._host_buffers[block.index, slot] = buffer
                storage.on_host = buffer.copy_(storage.on_device, non_blocking=True)

    def _release(self, block: _Block) -> None:
        self._wait(block)
        block.is_offloaded = bool(block.storages)
        for storage in block.storages:
            storage.on_device = None

    def _prefetch(self, block: _Block) -> None:
        if not block.is_offloaded:
            return
        # From here on only autograd holds them, and it lets each go once it has used it.
        storages = block.storages
        block.storages = []
        block.is_offloaded = False
        pairs = []
        for storage in storages:
            assert storage.on_host is not None
            storage.on_device = torch.empty_like(storage.on_host, device=self._device, pin_memory=False)
            pairs.append((storage.on_device, storage.on_host))
        with self._copying(block):
            for on_device, on_host in pairs:
                on_device.copy_(on_host, non_blocking=True)

    @contextmanager
    def _copying(self, block: _Block) -> Iterator[None]:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            yield
        block.copied = self._stream.record_event() if self._stream else None

    def _wait(self, block: _Block) -> None:
        """Makes the device, and not the host, wait for a block's copy."""
        if block.copied:
            torch.cuda.current_stream().wait_event(block.copied)
            block.copied = None
