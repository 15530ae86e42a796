"""The tensors that a model is called with, and whether two calls are given the very same ones."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch


def tensors_in(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if not value.is_nested and value.dim():
            yield value
    elif depth and isinstance(value, (Mapping, list, tuple)):
        for one in (list(value.values()) if isinstance(value, Mapping) else value)[:16]:
            yield from tensors_in(one, depth - 1)


class Identity:
    """Which values a tensor held. It keeps no memory alive, and an address would not do, as it is reused."""

    def __init__(self, tensor: torch.Tensor) -> None:
        base = tensor if tensor._base is None else tensor._base
        self._place: tuple[Any, ...] = ()
        # A weak reference to a weight would make `torch.utils.swap_tensors` raise.
        self._base = None
        if type(base) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_inference():
            self._base = weakref.ref(base)
            self._place = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor._version

    def is_same(self, other: Identity) -> bool:
        base = self._base() if self._base else None
        return (
            base is not None and self._place == other._place and bool(other._base and other._base() is base)
        )
