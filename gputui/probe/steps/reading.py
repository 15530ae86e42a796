"""Reading the grade and the losses of a backward pass, and starting the recording at the first."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from gputui.probe.failure import is_from_a_signal_handler
from gputui.probe.steps import tensors
from gputui.probe.steps.losses import BackwardCall, Loss, LossFinder
from gputui.probe.steps.passes import Grade
from gputui.probe.steps.tracker import StepTracker
from gputui.probe.watcher import watcher
from gputui.protocol.facts import Facts


class Capture:
    """What a CUDA graph holds. Its replays fire no hook, and leave their losses in these tensors."""

    def __init__(self) -> None:
        self.passes: list[tuple[Grade, list[Loss]]] = []
        self.optimizer: weakref.ref[Any] | None = None


def read_pass(
    call: BackwardCall, finder: LossFinder, capture: Capture | None, *, has_optimizer: bool
) -> tuple[Grade, list[Any]] | None:
    """The grade and the kept losses of any pass. None for one that is no training, or is being captured."""
    first = next((one for one in (*call.outputs, *call.inputs) if isinstance(one, torch.Tensor)), None)
    # torch 2.6 does not say that it is compiling while it traces a graph's backward pass.
    if (
        finder.in_a_trial
        or torch._guards.TracingContext.try_get()
        or (first is not None and not tensors.is_real(first))
    ):
        return None
    if not (call.accumulate_grad or watcher.tracker or has_optimizer or call.is_for_parameters):
        return None  # A process with no weights takes a derivative.
    tracker = None if capture else tracker_on(None if first is None else first.device)
    try:
        with torch._C._DisableFuncTorch():
            grade, losses = finder.find(call)
            kept = keep_losses(grade, losses) if tracker else []
    except Exception as error:
        if is_from_a_signal_handler(error):
            raise
        watcher.open_account().unread_passes += 1
        grade, losses, kept = Grade.ACTIVATIONS, [], []
    # Holding a large tensor would keep a graph from using its memory again.
    if capture and (grade >= Grade.PER_SAMPLE or all(loss.values.numel() == 1 for loss in losses)):
        capture.passes.append((grade, losses))
    if tracker is None:
        return None
    if finder.shared_by and not (tracker.losses_are_shares or watcher.manual):
        tracker.losses_are_shares = True
        watcher.facts(Facts(loss_shared_by=finder.shared_by))
    return grade, kept


def tracker_on(device: torch.device | None) -> StepTracker | None:
    """The tracker, which this starts or moves to a GPU if need be."""
    tracker = watcher.tracker or watcher.start(device)
    if tracker and device and device.type != "cpu" and not watcher.gpu:
        return watcher.move(tracker, device)
    return tracker


def keep_losses(grade: Grade, losses: list[Loss]) -> list[Any]:
    return [loss.kept(grade, watcher.gpu) for loss in losses]
