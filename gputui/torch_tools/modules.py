"""Finding a script's modules, and the names that they and their weights have in its model."""

from __future__ import annotations

import gc
import re
from collections.abc import Iterator
from itertools import compress
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from gputui.torch_private import core as private

_WRAPPERS = ("DistributedDataParallel", "DataParallel", "OptimizedModule", "DeepSpeedEngine", "Objective")
_WRAPPER_NAMES = re.compile(r"\.?(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\b")


def instances_of(*bases: type) -> list[Any]:
    """All in the process. It takes tens of milliseconds, but nothing has to be hooked for it."""
    classes, unseen = set(bases), list(bases)
    while unseen:
        new: set[type] = set(type.__subclasses__(unseen.pop())) - classes
        classes |= new
        unseen += new
    everything = gc.get_objects()
    # No Python code runs here, so no other thread does while its half-built objects are in the list.
    return list(compress(everything, map(classes.__contains__, map(type, everything))))


def all_modules() -> list[Module]:
    """All in the process that have been built."""
    return [module for module in instances_of(Module) if private.is_built(module)]


def parts_of(module: Module) -> list[Module]:
    """A module and all those inside it. It calls nothing that a subclass could have overridden."""
    return [part for _, part in _walk(module, "", set())]


def children(module: Module) -> dict[str, Module]:
    return {name: child for name, child in private.child_slots(module).items() if child is not None}


def own_weights(module: Module) -> dict[str, Parameter]:
    return {name: weight for name, weight in private.weight_slots(module).items() if weight is not None}


def own_buffers(module: Module) -> list[Tensor]:
    return [buffer for buffer in private.buffer_slots(module).values() if buffer is not None]


def is_wrapper(module: Module) -> bool:
    """Whether it only runs the model that it holds in another way."""
    return type(module).__name__ in _WRAPPERS


class Models:
    """The process's modules as they are now. It keeps them alive, so do not keep it."""

    def __init__(self) -> None:
        self.modules: list[Module] = all_modules()
        self._names: dict[int, str] = {}
        self._owners: dict[int, Module] = {}
        inner = [module for module in self.modules if not is_wrapper(module)]
        held = {id(child) for module in inner for child in children(module).values()}
        self.roots = [module for module in inner if id(module) not in held]
        trees = [list(_walk(module, "", set())) for module in self.roots]
        # The largest model comes last, so a layer that two of them share gets its name from that one.
        for tree in sorted(trees, key=len):
            for path, module in tree:
                self._add(_WRAPPER_NAMES.sub("", path).lstrip("."), module)

    def name(self, key: int) -> str | None:
        """The name of the module or the weight that has this id. A whole model goes by its class."""
        return self._names.get(key)

    def owner(self, key: int) -> Module | None:
        """The module that holds the weight or the buffer that has this id."""
        return self._owners.get(key)

    def _add(self, path: str, module: Module) -> None:
        self._names[id(module)] = path or type(module).__name__
        for name, weight in own_weights(module).items():
            self._names[id(weight)] = f"{path or type(module).__name__}.{name}"
            self._owners[id(weight)] = module
        for buffer in own_buffers(module):
            self._owners[id(buffer)] = module


def _walk(module: Module, path: str, seen: set[int]) -> Iterator[tuple[str, Module]]:
    if id(module) in seen:
        return
    seen.add(id(module))
    yield path, module
    for name, child in children(module).items():
        yield from _walk(child, path if is_wrapper(module) else f"{path}.{name}", seen)
