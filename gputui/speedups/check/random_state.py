"""The state of random generators, saved and put back."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Iterable
from typing import Any

import torch


def device_generator(device: torch.device) -> torch.Generator:
    """The one that a device's dropout draws from.

    On a GPU it is a second handle on the same state. Setting the first would make cuDNN seed its own anew.
    """
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index].graphsafe_get_state()
    return torch.default_generator


class RandomState:
    """That of a device, of Python, of numpy and of torch on the host, and of any `others`."""

    def __init__(self, device: torch.device, others: Iterable[Any] = ()) -> None:
        self._generators: list[Any] = [device_generator(device), random, *others]
        if numpy := sys.modules.get("numpy.random"):
            self._generators.append(numpy)
        if device.type != "cpu":
            self._generators.append(torch.default_generator)
        self._states = list(map(_state_of, self._generators))

    def device_has_drawn(self) -> bool:
        return self._has_drawn(0)

    def host_has_drawn(self) -> bool:
        return any(map(self._has_drawn, range(1, len(self._generators))))

    def restore(self) -> None:
        for place in filter(self._has_drawn, range(len(self._generators))):
            generator, state = self._generators[place], self._states[place]
            if _is_numpys_new_kind(generator):
                generator.bit_generator.state = state
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(state)

    def _has_drawn(self, place: int) -> bool:
        saved, state = self._states[place], _state_of(self._generators[place])
        if isinstance(state, torch.Tensor):
            return not torch.equal(state, saved)
        return pickle.dumps(state) != pickle.dumps(saved)  # numpy's holds an array.


def _state_of(generator: Any) -> Any:
    if _is_numpys_new_kind(generator):
        return generator.bit_generator.state
    read = getattr(generator, "getstate", None) or getattr(generator, "get_state", None)
    return read() if read else None


def _is_numpys_new_kind(generator: Any) -> bool:
    return hasattr(type(generator), "bit_generator")
