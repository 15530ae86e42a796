"""Looking into samples and batches of any type."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

_PLAIN = (int, float, bool, str, bytes, bytearray, type(None))


def digest(value: Any) -> bytes:
    """The same for two values only if they hold the same, bit for bit."""
    checksum = hashlib.sha256()
    for piece in _pieces(value):
        checksum.update(piece)
    return checksum.digest()


def _pieces(value: Any) -> Iterator[bytes]:
    if type(value) in _PLAIN or isinstance(value, (type, FunctionType, BuiltinFunctionType)):
        yield value if isinstance(value, bytes) else f"{value!a},".encode()
    elif is_dense(value):
        yield f"{type(value)}{value.dtype}{value.shape}".encode()
        yield bytes_of(value)
    elif type(value) in (list, tuple) or isinstance(value, Iterator):  # Pinning turns a tuple into a list.
        yield b"["
        for member in value:
            yield from _pieces(member)
        yield b"]"
    elif isinstance(value, Mapping):
        yield from _pieces([type(value), *value.items()])
    elif isinstance(value, (set, frozenset)):
        yield from sorted(map(digest, value))
    elif type(value).__name__ == "ndarray":
        yield from _pieces([str(value.dtype), value.shape])
        yield from _pieces(value.tolist() if value.dtype.hasobject else value.tobytes())
    else:
        yield from _pieces(value.__reduce_ex__(4))


def is_dense(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def bytes_of(tensor: torch.Tensor) -> bytes:
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(values.data_ptr(), values.nbytes) if values.nbytes else b""


def tensors_in(value: Any, depth: int = 6) -> Iterator[torch.Tensor]:
    """The dense ones."""
    if is_dense(value):
        yield value
    elif depth and not isinstance(value, type):
        if isinstance(value, (list, tuple)):
            members: Any = value
        else:
            members = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
        for member in members:
            if type(member) not in _PLAIN:
                yield from tensors_in(member, depth - 1)


def bytes_in(batch: Any) -> int:
    """A worker sends all of the tensor that one in its batch is a view of."""
    storages = (tensor.untyped_storage() for tensor in tensors_in(batch))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def keeps_its_types_when_pinned(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(keeps_its_types_when_pinned, value.values()))
    if type(value) is list:
        return all(map(keeps_its_types_when_pinned, value))
    return is_dense(value) or type(value) in _PLAIN
