"""The two ways in which samples are kept. Forks write them into memory that they share with the script."""

from __future__ import annotations

import io
import math
import mmap
import pickle
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from gputui.speedups.data import batches
from gputui.speedups.data.forks import ForkError
from gputui.speedups.data.reader import Reader
from gputui.torch_private import loaders as private

UNEVEN = "its samples differ in shape or type"
TOO_LARGE = "its samples do not fit in the job's spare RAM"
_WIDEST_TYPES = ((16, torch.complex128), (8, torch.int64), (4, torch.int32), (1, torch.uint8))


class TensorColumn(NamedTuple):
    """One tensor of a batch, without its first dimension."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def layout_of(batch: Any, rows: int) -> Any:
    """A batch's lists and dicts, with a TensorColumn for each tensor. None if it holds anything else."""
    if type(batch) is torch.Tensor:
        is_plain = batches.is_dense(batch) and batch.is_contiguous() and not batch.requires_grad
        has_rows = is_plain and batch.numel() and batch.shape[:1] == (rows,)
        return TensorColumn(batch.dtype, tuple(batch.shape[1:])) if has_rows else None
    if type(batch) not in (list, dict):
        return None
    members = [layout_of(member, rows) for member in (batch.values() if type(batch) is dict else batch)]
    if None in members:
        return None
    return dict(zip(batch, members)) if type(batch) is dict else members


def leaves(value: Any) -> list[Any]:
    if isinstance(value, TensorColumn) or not isinstance(value, (list, tuple, Mapping)):
        return [value]
    members = value.values() if isinstance(value, Mapping) else value
    return [leaf for member in members for leaf in leaves(member)]


def kinds_in(sample: Any) -> list[str]:
    """torch's collation goes by the types in a batch's first sample, so all must have the same."""
    return [f"{type(leaf).__name__} {getattr(leaf, 'dtype', '')}" for leaf in leaves(sample)]


class ColumnStore:
    """For torch's own collation of samples that all have one shape: a batch is one gather for each tensor."""

    def __init__(self, reader: Reader, size: int, layout: Any, kinds: list[str]) -> None:
        self._reader, self._layout, self._kinds = reader, layout, kinds
        self._tables = [_table(column, size) for column in leaves(layout)]

    def write(self, keys: range, samples: Any, writer: int) -> None:
        if any(kinds_in(sample) != self._kinds for sample in samples):
            raise ForkError(UNEVEN)
        try:
            batch = self._reader.collated(samples)
        except (RuntimeError, KeyError):
            raise ForkError(UNEVEN) from None
        if repr(layout_of(batch, len(keys))) != repr(self._layout):
            raise ForkError(UNEVEN)
        for table, tensor in zip(self._tables, leaves(batch)):
            table[keys.start : keys.stop] = tensor.view(len(keys), -1).view(table.dtype)

    def batch(self, index: Any, *, pins: bool) -> Any:
        rows = torch.frombuffer(array("q", index), dtype=torch.int64)
        return _gather(self._layout, iter(self._tables), rows, pins)


def _table(column: TensorColumn, size: int) -> torch.Tensor:
    """Of the widest type that fits a row. torch wakes its threads for many elements, which costs more."""
    dtype = next(dtype for width, dtype in _WIDEST_TYPES if column.row_bytes % width == 0)
    return torch.frombuffer(mmap.mmap(-1, size * column.row_bytes), dtype=dtype).view(size, -1)


def _gather(layout: Any, tables: Any, rows: torch.Tensor, pins: bool) -> Any:
    if type(layout) is list:
        return [_gather(member, tables, rows, pins) for member in layout]
    if type(layout) is dict:
        return {name: _gather(member, tables, rows, pins) for name, member in layout.items()}
    table, count = next(tables), rows.numel()
    tensor = torch.empty((count, *layout.shape), dtype=layout.dtype, device="cpu", pin_memory=pins)
    torch.index_select(table, 0, rows, out=tensor.view(count, -1).view(table.dtype))
    return tensor


class SampleStore:
    """For any other loader. Samples are pickled, so that each read gives a copy to do anything with."""

    def __init__(self, reader: Reader, size: int, room_bytes: int, writers: int) -> None:
        """Room that is never written to takes no memory."""
        self._reader, self._size = reader, size
        self._memory = memoryview(mmap.mmap(-1, room_bytes))
        self._starts, self._ends = (memoryview(mmap.mmap(-1, 8 * size)).cast("q") for _ in range(2))
        self._room_of_a_writer = room_bytes // writers
        self._written = 0
        """By the process that this copy is in."""

    def write(self, keys: range, samples: Any, writer: int) -> None:
        for key, sample in zip(keys, samples):
            data, start = pickled(sample), writer * self._room_of_a_writer + self._written
            self._written += len(data)
            if self._written > self._room_of_a_writer:
                raise ForkError(TOO_LARGE)
            self._memory[start : start + len(data)] = data
            self._starts[key], self._ends[key] = start, start + len(data)

    def samples(self, index: Any) -> list[Any]:
        keys = self._reader.keys(index)
        if min(keys) < 0:
            raise IndexError(min(keys))
        return [pickle.loads(self._memory[self._starts[key] : self._ends[key]]) for key in keys]

    def collated(self, samples: list[Any], *, pins: bool) -> Any:
        batch = self._reader.collated(samples)
        return private.pinned(batch) if pins else batch


def pickled(sample: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL - 1).dump(sample)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own way is ten times as slow, and stores all of the tensor that a row is a view of."""
        if type(value) is not torch.Tensor or not batches.is_dense(value) or not value.numel():
            return NotImplemented
        if value.requires_grad:
            raise ForkError("its samples need gradients")
        strides = torch.empty_like(value).stride()
        return _tensor, (bytearray(batches.bytes_of(value)), value.dtype, tuple(value.shape), strides)


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    return tensor.copy_(torch.frombuffer(data, dtype=dtype).view(shape))
