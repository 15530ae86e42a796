"""The backward passes that wait for their update. Each thread has its own."""

from __future__ import annotations

from enum import IntEnum
from threading import get_ident
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gputui.probe.core.steps.readout import Scalar
    from gputui.probe.core.steps.tracker import Moment


class BackwardKind(IntEnum):
    """How surely a backward pass starts from the loss that is trained on.

    A step's loss is the sum of its passes of the surest kind. The others are only checked for NaN.
    """

    UNREAD = 0
    """It starts from something that has no value to read, such as an edge of the graph."""
    ACTIVATIONS = 1
    """It continues a pass that began elsewhere, as in a stage of a pipeline."""
    INPUT_GRADIENT = 2
    """`autograd.grad` for something that is not a parameter, as in a gradient penalty."""
    INNER_GRADIENT = 3
    """`autograd.grad` for parameters, with a graph for a later pass, as in meta-learning."""
    WEIGHT_GRADIENT = 4
    """`autograd.grad` for parameters."""
    PER_SAMPLE = 5
    """`backward` from several values, each with a weight."""
    CACHED = 6
    """`backward` from a loss that stops at embeddings, whose gradients a later pass takes on."""
    LOSS = 7

    @property
    def trains(self) -> bool:
        """Whether such a pass is sure to be for an update of the weights."""
        return self >= BackwardKind.WEIGHT_GRADIENT or self is BackwardKind.ACTIVATIONS


class Passes:
    """What one thread has done since its last update."""

    def __init__(self) -> None:
        self.count = 0
        self.kind = BackwardKind.UNREAD
        self.losses: list[Scalar] = []
        self.divisor: float | None = None
        """What the script divided those losses by, if anything."""
        self.cleared = 0
        """How many of the losses, from the first on, are of passes whose gradients were cleared."""
        self.gradient: Any = None
        """A weak reference to a gradient that the latest pass left, if that was watched."""
        self.held_ends: list[tuple[int, Moment]] = []
        """Where steps may have ended with no hook: after how many of the losses, and when."""
        self.update_depth = 0
        """How many calls of `step` the thread was last known to be inside. An optimizer may wrap another."""
        self.optimizer_id: int | None = None
        """That of the outermost, in the latest update."""
        self.closure_mark: Any = None
        """The WeightVersions after the latest pass inside the update under way."""
        self.closure_repeats = False
        """Whether that update has called its closure a second time."""
        self.is_overdue = False
        """Whether more passes have come than the script usually accumulates."""
        self.has_passed = False
        self.has_updated = False

    @property
    def is_mid_step(self) -> bool:
        """Whether an update is due. An evaluation may take gradients too, but not for the weights."""
        return self.count > 0 and self.kind not in (BackwardKind.INPUT_GRADIENT, BackwardKind.INNER_GRADIENT)

    def add(self, kind: BackwardKind, losses: list[Scalar]) -> list[Scalar]:
        """Takes in a pass. Returns the losses that have turned out to be no part of the step's."""
        self.count += 1
        self.has_passed = True
        if kind < self.kind:
            return losses
        if kind == self.kind:
            self.losses += losses
            return []
        outranked, self.losses = self.losses, losses
        self.kind = kind
        self.cleared = 0
        return outranked

    def leave_update(self) -> None:
        self.closure_mark, self.closure_repeats = None, False

    def take(self) -> list[Scalar]:
        losses, self.losses = self.losses, []
        self.count = self.cleared = 0
        self.kind = BackwardKind.UNREAD
        self.gradient = self.divisor = None
        self.held_ends = []
        return losses


class ThreadPasses(dict[int, Passes]):
    """The passes of each thread, by its id."""

    def __missing__(self, thread: int) -> Passes:
        passes = self[thread] = Passes()
        return passes

    def current(self) -> Passes:
        return self[get_ident()]

    def has_current_thread(self) -> bool:
        passes = self.get(get_ident())
        return passes is not None and (passes.has_updated or passes.has_passed)

    def for_update(self) -> Passes:
        """This thread's passes. One that only ever updates takes over those of the threads that never do."""
        own = self.current()
        if not (own.has_passed or own.count):
            helpers = [other for other in self.values() if other.count and not other.has_updated]
            own.kind = max((helper.kind for helper in helpers), default=own.kind)
            for helper in helpers:
                if helper.kind == own.kind:
                    own.count += helper.count
                    own.losses += helper.take()
        own.has_updated = True
        own.is_overdue = False
        return own

    def take_all(self) -> list[Scalar]:
        return [loss for passes in self.values() for loss in passes.take()]
