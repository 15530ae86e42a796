"""The state of random generators, saved and put back."""

from __future__ import annotations

import pickle
import random
import re
import sys
from collections.abc import Iterable, Set
from typing import Any

import torch
from torch.nn import Module

from gputui.torch_tools.patching import Patches

_TORCHS_DRAWS = re.compile(r"rand|bernoulli|normal_?$|uniform_$|multinomial|poisson|exponential_|manual_seed")


def device_generator(device: torch.device) -> torch.Generator:
    """The one that a device's dropout draws from.

    On a GPU it is a second handle on the same state. Setting the first would make cuDNN seed its own anew.
    """
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index].graphsafe_get_state()
    return torch.default_generator


class Reseeding:
    """Counts the times that a GPU's generator is set.

    cuDNN has one of its own for the dropout of recurrent layers, and seeds that anew in the next plain call.
    No graph would, and an extra pass would take that turn away from the script.
    """

    count = 0
    matters = False
    """Whether such a layer has been seen."""

    @classmethod
    def listen(cls, patches: Patches) -> None:
        def note(call: object) -> None:
            cls.count += 1

        for name in ("set_rng_state", "manual_seed", "manual_seed_all"):
            patches.listen(torch.cuda, name, after=note, in_compiler=True)


def has_cudnns_dropout(module: Module, device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and isinstance(module, torch.nn.RNNBase)
        and module.dropout > 0
        and module.training
    )


def host_generators(names: Set[str], device: torch.device) -> list[Any]:
    """The global ones that code with these names may draw from.

    No other is put back after a pass, since a thread that prepares batches may have drawn from it meanwhile.
    """
    found: list[Any] = [random, sys.modules.get("numpy.random")] if "random" in names else []
    if device.type != "cpu" and any(map(_TORCHS_DRAWS.match, names)):
        found.append(torch.default_generator)
    return list(filter(None, found))


class RandomState:
    """That of a device's generator, and of some others."""

    def __init__(self, device: torch.device, others: Iterable[Any]) -> None:
        self._generators: list[Any] = [device_generator(device), *others]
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
