"""Watches all that a call of a module can read besides its arguments, which is what a replay would freeze."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gputui.speedups.check.footprint import Footprint
from gputui.speedups.check.random_state import Reseeding, host_generators
from gputui.speedups.check.reach import Reach
from gputui.torch_tools.device import uses_tf32

_requires_grad = attrgetter("requires_grad")


class StateWatch:
    def __init__(self, roots: list[Any], footprint: Footprint) -> None:
        found = Reach(roots, footprint)
        self.slots = found.slots
        self.tensors = found.tensors
        """Those on the model's device. A graph reads their values afresh, but not their addresses."""
        self.generators = found.generators + host_generators(found.names, footprint.device)
        self.outside_effect = footprint.outside_effect or found.outside_effect
        self.modules = found.modules
        self.arrays = found.arrays
        """Tensors and arrays on the host, whose values become constants of a graph."""
        self.others = found.others
        """Tensors that are sparse, have code of their own, or lie on another device."""
        self.is_complete = found.is_complete and footprint.is_complete
        """False if there was too much to watch, or code that is not known."""
        self._sets, self._caches = found.sets, found.caches
        self._has_hidden_state = bool(footprint.hidden_state)
        self._summary = self._summarize()

    def is_unchanged(self) -> bool:
        return self.slots.are_unchanged() and self._summarize() == self._summary

    def has_the_same_addresses(self) -> bool:
        return list(map(Tensor.data_ptr, self.tensors)) == self._summary[0]

    def name_of_the_change(self) -> str:
        return f"`{name}`" if (name := self.slots.name_of_a_change()) else "something that it reads"

    def _summarize(self) -> tuple[object, ...]:
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        return (
            list(map(Tensor.data_ptr, self.tensors)),
            list(map(_requires_grad, self.tensors)),
            list(map(_values_of, self.arrays + self._sets)),
            [cached.cache_info().misses for cached in self._caches],
            self._has_hidden_state and Reseeding.count,
            uses_tf32(),
            torch.are_deterministic_algorithms_enabled(),
            cudnn.enabled,
            cudnn.deterministic,
            cuda.flash_sdp_enabled(),
            cuda.mem_efficient_sdp_enabled(),
        )


def _values_of(array: Any) -> object:
    if isinstance(array, set):
        return frozenset(array)
    return array.tolist() if isinstance(array, Tensor) else array.tobytes()
