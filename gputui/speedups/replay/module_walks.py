"""Keeps the result of walking a model's tree, for as long as the tree stays the same.

Trainer calls `model.train()` and counts the parameters in every pass, while the GPU waits. With LoRA that is
thousands of modules, and a fifth of what a replayed step has left.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from typing import Any

from torch.nn import Module

from gputui.protocol.failures import reraise_if_the_scripts
from gputui.protocol.speedups import SpeedUp
from gputui.speedups.check.footprint import Footprint
from gputui.speedups.check.slots import Slots
from gputui.speedups.switchboard import Switchboard
from gputui.torch_private import speedups as private
from gputui.torch_tools import modules
from gputui.torch_tools.own_work import own_work
from gputui.torch_tools.patching import AnyFunction, Patches, is_compiling, never_compiled

_FIRST_WEIGHTS = 4
"""These come from a real walk, as many callers want only one, for its device."""
_WALKS_TO_WAIT = 3
_OLDEST_GENERATION = 2
_training = itemgetter("training")


class _Tree:
    def __init__(self, root: Module, weights: list[Any]) -> None:
        parts = modules.parts_of(root)
        self.weights = weights
        self._members = list(map(vars, parts))
        # What torch.compile returns has no flag of its own.
        self._flagged = [members for members in self._members if "training" in members]
        self._slots = Slots()
        for members in self._members:
            for name in private.TABLES_OF_A_WALK:
                self._slots.add(members, name, members[name])
                self._slots.add_size(members[name])
                for key, value in members[name].items():
                    self._slots.add(members[name], key, value)
        # A class may do more in `train` than set a flag. That of transformers does so only for a new mode.
        own = {type(part).train.__module__ for part in parts[1:]}
        self._only_sets_flags = all(
            name.startswith(("torch.nn.modules.module", "transformers.")) for name in own
        )
        self._only_sets_flags &= not any("train" in members for members in self._members)
        self.is_unchanged()  # If that raises, then here and not in the script's call.

    def is_unchanged(self) -> bool:
        return self._slots.are_unchanged()

    def is_all_in_training(self) -> bool:
        return self._only_sets_flags and all(map(_training, self._flagged)) and self.is_unchanged()


class ModuleWalks:
    def __init__(self, board: Switchboard, patches: Patches) -> None:
        self._board, self._patches = board, patches
        self._trees: dict[int, _Tree] = {}
        self._walks: dict[int, int] = {}
        """By each module's id, the real ones since it had a tree."""
        self._is_installed = False

    def install(self) -> None:
        if not self._is_installed:
            self._is_installed = True
            self._patches.wrap(Module, "train", self._train)
            self._patches.wrap(Module, "named_parameters", self._named_parameters)
            gc.callbacks.append(self._on_collection)
            self._patches.on_undo(lambda: gc.callbacks.remove(self._on_collection))

    def _on_collection(self, phase: str, details: dict[str, int]) -> None:
        """A tree holds its model's attributes, which may hold the model."""
        if phase == "start" and details["generation"] == _OLDEST_GENERATION:
            for key in self._trees:
                self._walks[key] = -_WALKS_TO_WAIT
            self._trees = {}

    never_compiled(_on_collection)

    def _is_on(self) -> bool:
        return self._board.is_on(SpeedUp.REPLAY) and own_work.thread is None and not Footprint.is_being_taken

    def _train(self, original: AnyFunction) -> AnyFunction:
        def train(module: Module, mode: bool = True) -> Any:
            tree = None if is_compiling() or mode is not True else self._trees.get(id(module))
            return module if tree and self._is_on() and tree.is_all_in_training() else original(module, mode)

        return train

    def _named_parameters(self, original: AnyFunction) -> AnyFunction:
        def named_parameters(
            module: Module, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
        ) -> Any:
            walk = original(module, prefix, recurse, remove_duplicate)
            is_usual = not is_compiling() and not prefix and recurse and remove_duplicate and self._is_on()
            return self._walk(module, walk, original) if is_usual else walk

        return named_parameters

    def _walk(self, module: Module, walk: Iterator[Any], original: AnyFunction) -> Iterator[Any]:
        key, weights = id(module), list(islice(walk, _FIRST_WEIGHTS))
        yield from weights
        if len(weights) < _FIRST_WEIGHTS:
            return
        if (tree := self._trees.get(key)) and tree.is_unchanged():
            yield from tree.weights[_FIRST_WEIGHTS:]
            return
        self._trees.pop(key, None)
        if key not in self._walks:
            weakref.finalize(module, self._drop, key)
        self._walks[key] = self._walks.get(key, 0) + 1
        if self._walks[key] >= _WALKS_TO_WAIT:
            self._walks[key] = -_WALKS_TO_WAIT * 10  # A tree that keeps changing is seldom worth building.
            try:
                self._trees[key] = _Tree(module, list(original(module)))
            except Exception as error:  # It is no ordinary module.
                reraise_if_the_scripts(error)
        yield from walk

    def _drop(self, key: int) -> None:
        self._trees.pop(key, None)
        self._walks.pop(key, None)
