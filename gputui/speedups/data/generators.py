"""The random generators that reading a dataset may draw from: the global ones, and those that it holds."""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any

import torch

from gputui.speedups.data import fingerprints


class Generators:
    def __init__(self, roots: list[Any]) -> None:
        numpy = sys.modules.get("numpy.random")
        kinds = (random.Random, torch.Generator, *((numpy.RandomState, numpy.Generator) if numpy else ()))
        held = {id(part): part for part in fingerprints.parts(roots) if isinstance(part, kinds)}
        self._all: list[Any] = [random, torch.default_generator, *([numpy] if numpy else []), *held.values()]

    def states(self) -> list[object]:
        return [_state(generator) for generator in self._all]

    def reseed(self, seed: int) -> None:
        seeds = random.Random(seed)
        for generator in self._all:
            own = seeds.getrandbits(32)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            elif not hasattr(generator, "seed"):  # numpy's Generator.
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                generator.seed(own)


def _state(generator: Any) -> object:
    if isinstance(generator, random.SystemRandom):
        return object()  # It has none, so it may always have been drawn from.
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if not hasattr(generator, "seed"):  # numpy's Generator.
        return pickle.dumps(generator.bit_generator.state)
    return generator.getstate() if hasattr(generator, "getstate") else pickle.dumps(generator.get_state())
