"""The base class of the speed-ups that change a model's training calls. `checked_changes` checks each."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch.nn import Module

from gputui.protocol.speedups import SpeedUp
from gputui.speedups.check.footprint import Footprint
from gputui.speedups.check.rehearsal import Pass, Rehearsal
from gputui.speedups.check.values import Flat
from gputui.speedups.switchboard import Switchboard
from gputui.speedups.vram import Vram
from gputui.torch_tools.patching import AnyFunction


class Subject(NamedTuple):
    """A model, of which one training call has been followed."""

    model: Module
    footprint: Footprint
    board: Switchboard
    vram: Vram

    @property
    def device(self) -> torch.device:
        return self.footprint.device


class TrainingCall(NamedTuple):
    """One that is about to run."""

    inputs: Flat
    rehearse: Callable[[], tuple[Rehearsal, Pass]]
    """Gives a rehearsal of it, and its plain forward pass."""
    is_replayed: Callable[[], bool]
    """Whether there is a graph for it, with all the changes that are on."""


class ModelChange:
    speedup: SpeedUp
    may_draw_otherwise = False
    """Whether dropout may get other masks, if the user has asked for it by name."""
    lowers_the_precision = False

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def why_not(self, inputs: Flat) -> str | None:
        """Why it does not apply to the model, or None if it does."""
        raise NotImplementedError

    def takes(self, call: TrainingCall) -> bool:
        return True

    def wrapped(self, call: AnyFunction) -> AnyFunction:
        return call

    def switch(self, is_on: bool) -> None:
        """For what must also hold in the backward pass, in which a checkpoint runs its block again."""

    def leave_unchecked(self) -> None:
        """It has been turned off, though not for a difference in the results."""

    def in_a_graph(self) -> AbstractContextManager[object] | None:
        """What it does otherwise in a forward pass that is captured, if anything."""
        return None
