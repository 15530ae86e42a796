"""compile: a model's training calls go through torch.compile, which fuses its small kernels.

A model that is mostly a stack of like blocks is compiled block by block. They share their kernels, so that
takes about as long as one block.
"""

from __future__ import annotations

import os
import shutil
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import Module

from gputui.protocol.speedups import SpeedUp
from gputui.speedups import NO_GPU
from gputui.speedups.check.values import Flat
from gputui.speedups.models.change import ModelChange, Subject
from gputui.speedups.models.stand_in import StandIn
from gputui.torch_private import speedups as private
from gputui.torch_tools.modules import own_weights, parts_of
from gputui.torch_tools.patching import AnyFunction, is_compiling, never_compiled

_FEWEST_BLOCKS = 3
_SHARE_OF_THE_LAYERS = 0.6
"""What compiling saves goes by the layers, not by their weights. A ResNet's like blocks hold under half."""


class Compile(ModelChange):
    speedup = SpeedUp.COMPILE
    may_draw_otherwise = True

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.is_on = False
        self._blocks: list[Module] = []
        for block in repeated_blocks(subject.model):
            # A compiled checkpoint cannot be skipped, and one graph break in it leaves all of it uncompiled.
            checkpoints = id(block) in subject.footprint.checkpointers
            self._blocks += subject.footprint.parts_of(block, None) if checkpoints else [block]
        self._whole: AnyFunction | None = None

    def why_not(self, inputs: Flat) -> str | None:
        if self.subject.footprint.runs_compiled_code:
            return "the script already uses it"
        return why_it_cannot_compile(self.subject)

    def wrapped(self, call: AnyFunction) -> AnyFunction:
        """It lies innermost, so `call` is the model's own."""
        if self._blocks:
            return call
        self._whole = self._whole or _compiled(self.subject.model)
        return self._whole

    def switch(self, is_on: bool) -> None:
        if is_on and not self.is_on:
            for block in self._blocks:
                if not StandIn.of(block):
                    _CompiledBlock(block, self)
        self.is_on = is_on


class _CompiledBlock(StandIn):
    def __init__(self, block: Module, change: Compile) -> None:
        super().__init__(block)
        self._change, self._compiled = change, _compiled(block)

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not (self._change.is_on and torch.is_grad_enabled()) or private.is_jit_tracing():
            return self.plain(*args, **kwargs)
        return self._compiled(*args, **kwargs)


def repeated_blocks(model: Module) -> list[Module]:
    """Those of the outermost stacks, if they hold enough of the model."""
    blocks: list[Module] = []
    unseen = [model]
    while unseen:
        parts = list(unseen.pop().children())
        shapes = [(type(part), [weight.shape for weight in part.parameters()]) for part in parts]
        for part, shape in zip(parts, shapes):
            is_a_block = len(shape[1]) > 2 and shapes.count(shape) >= _FEWEST_BLOCKS
            is_a_block = is_a_block and not isinstance(part, (torch.nn.ModuleList, torch.nn.ModuleDict))
            (blocks if is_a_block else unseen).append(part)
    return blocks if sum(map(_count_layers, blocks)) >= _SHARE_OF_THE_LAYERS * _count_layers(model) else []


def _count_layers(module: Module) -> int:
    """Those with weights of their own."""
    return sum(bool(own_weights(part)) for part in parts_of(module))


def why_it_cannot_compile(subject: Subject) -> str | None:
    if isinstance(subject.model, torch.jit.ScriptModule):
        return "the model is TorchScript"
    if subject.device.type == "cuda":
        return None if find_spec("triton") else "Triton is not installed"
    if subject.device.type == "cpu" and not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++"))):
        return "there is no C++ compiler"
    return None


def why_no_cuda_graphs(subject: Subject) -> str | None:
    """That speed-up is this one and `replay`."""
    if subject.device.type != "cuda":
        return NO_GPU
    return (
        "the script already uses it" if subject.footprint.launches_graphs else why_it_cannot_compile(subject)
    )


def _compiled(module: Module) -> AnyFunction:
    private.recompile_for_new_hooks()
    call = getattr(module, private.EAGER_CALL)
    is_torchs = type(module).forward.__module__.startswith("torch.")  # Dynamo skips a call that starts there.
    function = (lambda *args, **kwargs: call(*args, **kwargs)) if is_torchs else call
    # With that option, dropout draws what it would have drawn.
    return torch.compile(function, options={"fallback_random": True})
