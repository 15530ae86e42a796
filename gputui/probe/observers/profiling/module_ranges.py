"""A range in torch's profile for each call of a module, named after its place in the model."""

from __future__ import annotations

import threading
from collections import Counter

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from gputui.torch_private import profiling as private
from gputui.torch_tools import modules

PREFIX = "module: "


class ModuleRanges:
    def __init__(self) -> None:
        self.classes: dict[str, str] = {}
        """The class of each module, by its name."""
        self._names: dict[int, str] = {}
        self._hooks: list[RemovableHandle] = []
        self._local = threading.local()

    def prepare(self) -> None:
        models, seen = modules.Models(), Counter[str]()
        roots = [root for root in models.roots if any(map(modules.own_weights, modules.parts_of(root)))]
        for root in roots:
            label = type(root).__name__
            seen[label] += 1
            label += f"#{seen[label]}" if seen[label] > 1 else ""
            for part in modules.parts_of(root):
                path = models.name(id(part)) or label
                name = label if part is root else f"{label}.{path}" if len(roots) > 1 else path
                self._names[id(part)], self.classes[name] = name, type(part).__name__

    def start(self) -> None:
        # Compiled code has no modules left, and Dynamo would compile it again for the hooks.
        if not private.has_compiled():
            self._hooks = [
                register_module_forward_pre_hook(self._entered),
                register_module_forward_hook(self._left, always_call=True),
            ]

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _entered(self, module: torch.nn.Module, inputs: object) -> None:
        if not torch.compiler.is_compiling() and (name := self._names.get(id(module))):
            opened = private.named_range(PREFIX + name)
            opened.__enter__()
            vars(self._local).setdefault("open", []).append((id(module), opened))

    def _left(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        if not torch.compiler.is_compiling():
            ranges = vars(self._local).get("open")
            if ranges and ranges[-1][0] == id(module):
                ranges.pop()[1].__exit__(None, None, None)
