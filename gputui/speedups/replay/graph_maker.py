"""Captures a call of one module within the free VRAM, and compares the graphs with the plain call."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Module

from gputui.protocol.failures import reraise_if_the_scripts
from gputui.protocol.speedups import SpeedUp
from gputui.speedups import STATIC_GRAPH
from gputui.speedups.check import tolerance
from gputui.speedups.check.comparison import Results
from gputui.speedups.check.rehearsal import Inconclusive, Pass, Rehearsal, Used
from gputui.speedups.check.state_watch import StateWatch
from gputui.speedups.check.values import Flat, Unsupported
from gputui.speedups.replay.backward_use import BackwardWatch
from gputui.speedups.replay.call_kind import CallKind
from gputui.speedups.replay.feeding import Feeder
from gputui.speedups.replay.graphed_pass import GraphedPass, Lane
from gputui.speedups.replay.lean_layers import LeanLayers
from gputui.speedups.replay.module_walks import ModuleWalks
from gputui.speedups.replay.padding import Padding, PaddingFeeder, reference_and_dropouts
from gputui.speedups.switchboard import Switchboard
from gputui.speedups.vram import Vram
from gputui.torch_tools.own_work import own_work
from gputui.torch_tools.patching import Patches

_MOST_LANES = 4
_MOST_FAILED_CAPTURES = 2
_POOL_TO_ACTIVATIONS = 1.5


class NoRoom(Exception):
    """The graphs of a call would take more VRAM than is theirs to take."""


class ReplayTools(NamedTuple):
    """What the replayers of a device share."""

    board: Switchboard
    patches: Patches
    vram: Vram
    backward_watch: BackwardWatch
    walks: ModuleWalks
    take_part: Callable[[Module], None]
    """Gives a part of a module a replayer of its own."""


class OtherSpeedUp(Protocol):
    def __hash__(self) -> int: ...

    def in_a_graph(self) -> AbstractContextManager[object] | None:
        """What it does otherwise in a forward pass that is captured, if anything."""


Variant = tuple[OtherSpeedUp, ...]
"""Those that are on for a call. A graph is only for calls with the same ones."""


class GraphMaker:
    def __init__(self, module: Module, tools: ReplayTools, release: Callable[[], None]) -> None:
        """`release` is the method that gives up all the module's graphs."""
        self.lanes: list[Lane] = []
        self._room_bytes = 0.0
        self._module, self._tools, self._release = module, tools, release

    @property
    def is_full(self) -> bool:
        """Whether all the calls that it can hold are waiting for their backward pass."""
        return len(self.lanes) == _MOST_LANES and self._free_lane() is None

    def rehearse(self, kind: CallKind, inputs: Flat) -> Rehearsal:
        if kind.footprint.launches_graphs:
            raise Unsupported("the script already uses CUDA graphs")
        if kind.footprint.checkpoints and self._tools.board.has_a_static_graph:
            raise Unsupported(STATIC_GRAPH)
        self._room_bytes = self._tools.vram.room_for_graphs_bytes()  # Before the checks hold any.
        rehearsal = Rehearsal(self._module, kind.footprint, inputs)
        _refuse_what_cannot_be_watched(rehearsal.watch)
        return rehearsal

    def try_padding(self, kind: CallKind, rehearsal: Rehearsal, plain: Pass) -> bool:
        try:
            kind.padding = Padding(
                self._module, rehearsal, plain, next(iter(kind.use.uses), ()), max(kind.lengths)
            )
        except Inconclusive:
            kind.lengths = {max(kind.lengths)}
        except Exception as error:
            reraise_if_the_scripts(error)
            kind.may_be_padded = False
            self._tools.board.decline(
                SpeedUp.REPLAY, f"its batches vary in length, and cannot be padded: {error}"
            )
        return kind.padding is not None

    def make(
        self, kind: CallKind, rehearsal: Rehearsal, plain: Pass, variant: Variant, length: int | None
    ) -> GraphedPass | None:
        """`length` is that to pad to. None if it has to be tried again. It raises if it cannot be done."""
        references: dict[Used, Results] = {}
        feeder = Feeder(rehearsal.device)
        for used in kind.use.uses or [()]:
            if kind.padding and length:
                references[used], dropouts = reference_and_dropouts(rehearsal, plain, used)
                feeder = PaddingFeeder(kind.padding, rehearsal, length, dropouts)
                self._tools.board.pads_with_dropout |= bool(dropouts)
            else:
                references[used] = rehearsal.reference(plain, used)
        if _has_side_effects(kind, rehearsal):
            return None
        lean = _lean(plain, rehearsal, variant) if kind.may_be_lean else None
        try:
            graphed = self._capture(kind, rehearsal, plain, lean or plain, feeder, references)
        except Exception as error:
            reraise_if_the_scripts(error)
            if lean is None or isinstance(error, (NoRoom, torch.OutOfMemoryError)) or is_a_wait(error):
                raise
            kind.may_be_lean = False
            return None
        if _has_side_effects(kind, rehearsal):
            return None
        kind.failed_captures = 0
        return graphed

    def _capture(
        self,
        kind: CallKind,
        rehearsal: Rehearsal,
        plain: Pass,
        captured: Pass,
        feeder: Feeder,
        references: dict[Used, Results],
    ) -> GraphedPass:
        vram, lane = self._tools.vram, self._free_lane()
        held_bytes = lane.pool.size_bytes if lane else 0
        # The script gets a copy of the gradients, beside the graph's own.
        gradient_bytes = sum(weight.nbytes for weight in rehearsal.weights) if kind.uses else 0
        room_bytes = held_bytes + self._room_bytes - gradient_bytes
        if _POOL_TO_ACTIVATIONS * rehearsal.activation_bytes + gradient_bytes > room_bytes:
            raise NoRoom
        if captured is not plain or isinstance(feeder, PaddingFeeder):
            for (
                used
            ) in references:  # Libraries set up for a shape at its first use, which cannot be captured.
                rehearsal.run(feeder.as_pass(captured), used)
        if lane is None:
            with own_work.extra_pass():
                self.lanes.append(lane := Lane(vram.new_pool(self._release)))
        vram.prepare_a_capture()
        graphed = GraphedPass(rehearsal, plain, captured, feeder, lane, kind, next(iter(references.values())))
        if lane.pool.size_bytes > room_bytes:
            raise torch.OutOfMemoryError
        for used, reference in references.items():
            if reason := disagreement(graphed, rehearsal, used, reference):
                raise Unsupported(f"when it is replayed, {reason}")
        return graphed

    def _free_lane(self) -> Lane | None:
        return next((lane for lane in self.lanes if lane.is_free), None)


def disagreement(graphed: GraphedPass, rehearsal: Rehearsal, used: Used, reference: Results) -> str | None:
    results = graphed.rehearse(rehearsal, used)
    return tolerance.disagreement(rehearsal, results, reference, graphed.plain, used)


def is_a_wait(error: BaseException) -> bool:
    """Whether CUDA has refused a call of the model's during a capture."""
    return "captur" in str(error).lower()


def _refuse_what_cannot_be_watched(watch: StateWatch) -> None:
    if watch.others:
        raise Unsupported("it has sparse or quantized tensors, or lies on several devices")
    if not watch.is_complete:
        raise Unsupported("its code can read more on the host than can be watched")
    if watch.outside_effect:
        raise Unsupported(watch.outside_effect)


def _has_side_effects(kind: CallKind, rehearsal: Rehearsal) -> bool:
    """The first time, it may only be filling a cache for a new shape."""
    _refuse_what_cannot_be_watched(rehearsal.watch)
    if effect := rehearsal.side_effect:
        kind.failed_captures += 1
        if kind.failed_captures >= _MOST_FAILED_CAPTURES:
            raise Unsupported(effect)
    return bool(effect)


def _lean(plain: Pass, rehearsal: Rehearsal, variant: Variant) -> Pass | None:
    """The pass with what only pays inside a graph, if there is any."""
    layers = LeanLayers([] if rehearsal.footprint.runs_compiled_code else rehearsal.watch.modules)

    def lean(tensors: list[Tensor]) -> Flat:
        with ExitStack() as stack:
            for context in filter(None, [layers.applied(), *(other.in_a_graph() for other in variant)]):
                stack.enter_context(context)
            return plain(tensors)

    return lean if layers or any(other.in_a_graph() for other in variant) else None
