"""Mistakes in the loss that its graph shows: an activation that is applied twice, and shapes that broadcast.

A node knows its line only if anomaly mode was on when it was made. So that mode is turned on once a mistake
is suspected, without its NaN checks, and off again when a later pass has shown the line.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from gputui.probe.core.backward.losses import BackwardPass
from gputui.probe.core.observer import ObserverContext
from gputui.probe.observers.inspection.base import Inspection
from gputui.protocol import frames
from gputui.protocol.mistakes import MistakeKind
from gputui.torch_private.inspection import DDP_SINK
from gputui.torch_tools.graph import Graph, Node, operation, shape_of

_APPLIED_TWICE: dict[str, tuple[str, MistakeKind]] = {
    "LogSoftmax": ("Softmax", "softmax_before_loss"),
    "BinaryCrossEntropyWithLogits": ("Sigmoid", "sigmoid_before_loss"),
}
"""For an operation that takes logits: the activation that it has built in."""
_KEEP_THE_VALUES = {
    *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Transpose", "T", "Permute"),
    *("Slice", "Select", "Index", "Clone", "ToCopy", "Alias", "Gather", DDP_SINK),
}
_ELEMENTWISE_LOSSES = ("MseLoss", "SmoothL1Loss", "HuberLoss")


class _Suspect(NamedTuple):
    kind: MistakeKind
    node: Node
    """The operation that is at fault."""
    loss: Node
    shapes: str | None = None
    is_sure: bool = True
    """False for a broadcast that the script may have asked for. Only its stack can tell."""


class LossGraph(Inspection):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._unplaced: dict[MistakeKind, tuple[frames.Frame | None, str | None]] = {}
        """The mistakes whose own line is not known yet, each with that of its pass and its subject."""
        self._keeps_stacks = False

    def early_pass_starts(self, backward: BackwardPass) -> None:
        graph, wants_stacks = backward.graph, False
        for suspect in (*_applied_twice(graph), *_broadcasts(graph)):
            if suspect.kind in self.found:
                continue
            if stack := _stack(suspect.node):
                self._unplaced.pop(suspect.kind, None)
                self._report_with_line(suspect, stack)
            else:
                wants_stacks = True
                if suspect.is_sure:
                    self._unplaced[suspect.kind] = frames.current_users(), suspect.shapes
        self._keep_stacks(wants_stacks or bool(self._unplaced))

    def training_ended(self, device_is_idle: bool) -> None:
        self.early_steps_end()

    def stop(self) -> None:
        self._keep_stacks(False)

    def early_steps_end(self) -> None:
        self._keep_stacks(False)
        while self._unplaced:
            kind, (line, subject) = self._unplaced.popitem()
            self.report(kind, line, subject)

    def _report_with_line(self, suspect: _Suspect, stack: str) -> None:
        line = _users_line(stack)
        if suspect.kind != "loss_broadcast":
            loss_line = _users_line(_stack(suspect.loss))
            self.report(suspect.kind, line, str(loss_line) if loss_line and loss_line != line else None)
        elif operation(suspect.node) != "Expand" or "in broadcast_tensors" in stack:
            self.report(suspect.kind, line, suspect.shapes)

    def _keep_stacks(self, wanted: bool) -> None:
        if wanted and not torch.is_anomaly_enabled():
            self._keeps_stacks = True
            torch.set_anomaly_enabled(True, False)
        elif self._keeps_stacks and not wanted:
            self._keeps_stacks = False
            if not torch.is_anomaly_check_nan_enabled():  # Otherwise the script has set the mode since.
                torch.set_anomaly_enabled(False, True)


def _stack(node: Node) -> str:
    return "".join(node.metadata.get("traceback_", ()))


def _users_line(stack: str) -> frames.Frame | None:
    return frames.innermost_users(frames.in_text(stack))


def _applied_twice(graph: Graph) -> Iterator[_Suspect]:
    for node, inputs in graph.inputs.items():
        if (name := operation(node)) in _APPLIED_TWICE:
            activation, kind = _APPLIED_TWICE[name]
            source = inputs[0]
            while operation(source) in _KEEP_THE_VALUES and len(graph.inputs[source]) == 1:
                source = graph.inputs[source][0]
            if operation(source) == activation:
                yield _Suspect(kind, source, node)


def _broadcasts(graph: Graph) -> Iterator[_Suspect]:
    for node, inputs in graph.inputs.items():
        name = operation(node)
        if name in _ELEMENTWISE_LOSSES and shape_of(node) == ():
            yield from _expanded(graph, node, inputs)
        elif name in ("Mean", "Sum") and shape_of(node) == ():
            yield from _broadcast_under_a_mean(graph, node, inputs[0])


def _broadcast_under_a_mean(graph: Graph, loss: Node, errors: Node) -> Iterator[_Suspect]:
    """Finds a broadcast in an unreduced loss, in l1_loss, or in `((a - b) ** 2).mean()`."""
    if operation(errors) in _ELEMENTWISE_LOSSES:
        yield from _expanded(graph, loss, graph.inputs[errors])
    elif operation(errors) in ("Pow", "Abs") and operation(difference := graph.inputs[errors][0]) == "Sub":
        operands = [node for node in graph.inputs[difference] if node is not None]
        yield from _expanded(graph, loss, operands)
        # With a gradient on both sides, it is a loss over all pairs.
        if len(operands) == 1:
            before, after = shape_of(operands[0]), shape_of(difference)
            if _pairs_all_samples(before, after):
                yield _Suspect("loss_broadcast", difference, loss, f"{before} to {after}")


def _expanded(graph: Graph, loss: Node, operands: list[Node | None]) -> Iterator[_Suspect]:
    for node in operands:
        if operation(node) == "Expand":
            before, after = shape_of(graph.inputs[node][0]), shape_of(node)
            if before and after and torch.Size(before).numel() < torch.Size(after).numel():
                is_sure = _pairs_all_samples(before, after)
                yield _Suspect("loss_broadcast", node, loss, f"{before} to {after}", is_sure)


def _pairs_all_samples(before: tuple[int, ...] | None, after: tuple[int, ...] | None) -> bool:
    """Whether a broadcast holds each sample against every other, as (N, 1) against (N,) does."""
    if not after or len(after) < 2 or after[0] != after[1] or after[0] == 1:
        return False
    return before in ((after[0], 1, *after[2:]), after[1:])
