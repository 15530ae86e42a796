"""How many parameters a script's models have, frozen ones included."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from typing import Any

from torch import nn

from gputui.probe import modules

_COPY_NAME = re.compile(
    r"(^|_)(ema|swa|target|teacher|momentum|ref|reference|averaged)(_|\d|$)", re.IGNORECASE
)


def size_of(weight: Any) -> int:
    """The number of its values. bitsandbytes packs several into one element."""
    unpacked = getattr(getattr(weight, "quant_state", None), "shape", None)
    return int(math.prod(unpacked) if unpacked else weight.numel())


def total(layers: Collection[nn.Module], trained: dict[int, int]) -> int:
    """The size of the models that hold the trained weights, whose sizes are given by their ids.

    A weight that is tied counts once. A model that holds none, such as a teacher, is left out. So is a
    frozen copy inside one that does.
    """
    inner = {id(child) for layer in layers for child in modules.children(layer).values()}
    found: dict[int, Any] = {}
    for root in layers:
        if id(root) not in inner and not trained.keys().isdisjoint(_weights(root)):
            _collect(root, trained, found, set())
    frozen = [one for key, one in found.items() if key not in trained and not nn.parameter.is_lazy(one)]
    return sum(trained.values()) + sum(map(size_of, frozen))


def _weights(module: nn.Module) -> dict[int, Any]:
    return {id(one): one for part in modules.parts_of(module) for one in modules.own_weights(part).values()}


def _collect(module: nn.Module, trained: dict[int, int], found: dict[int, Any], seen: set[int]) -> None:
    seen.add(id(module))
    found.update({id(weight): weight for weight in modules.own_weights(module).values()})
    children = modules.children(module)
    weights = {name: _weights(child) for name, child in children.items()}
    learners = [one for one in weights.values() if not trained.keys().isdisjoint(one)]
    # In a stack of equal blocks, a frozen one is no copy of a trained one.
    is_a_stack = isinstance(module, (nn.ModuleList, nn.Sequential))
    for name, child in children.items():
        if not trained.keys().isdisjoint(weights[name]):
            if id(child) not in seen:
                _collect(child, trained, found, seen)
        elif is_a_stack or not _is_a_copy(name, weights[name], learners, trained):
            found.update(weights[name])


def _is_a_copy(
    name: str, frozen: dict[int, Any], learners: list[dict[int, Any]], trained: dict[int, int]
) -> bool:
    shapes = _shapes(frozen)
    twins = [one for one in learners if _shapes(one) == shapes]
    has_layers = sum(len(shape) > 1 for shape in shapes) > 1
    if _COPY_NAME.search(name):
        return bool(twins) or has_layers
    return has_layers and any(trained.keys() <= twin.keys() for twin in twins)


def _shapes(weights: dict[int, Any]) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in weights.values() if not nn.parameter.is_lazy(weight)]


def has_others_that_could_run(seen: set[int], device: Any) -> bool:
    """Whether any module has a matrix on the device whose id is not among those seen."""
    weights = (weight for layer in modules.all_modules() for weight in modules.own_weights(layer).values())
    others = (one for one in weights if id(one) not in seen and not nn.parameter.is_lazy(one))
    return any(one.dim() > 1 and one.device == device for one in others)
