"""The usual step by the shortest way: one thread, one optimizer, and `backward` from a plain scalar.

Between two steps the script's own work empties the CPU's caches, so each line here costs ten times what it
would in a tight loop. A shortcut keeps the same state as the Loop, which hands one out after a step of this
kind. A method that returns False has changed nothing, and the Loop takes over.
"""

from __future__ import annotations

import math
import time
from threading import get_ident
from typing import Any

import torch

from gputui.probe.account import Account
from gputui.probe.steps import tensors
from gputui.probe.steps.batches import Batches
from gputui.probe.steps.losses import LossFinder
from gputui.probe.steps.passes import Grade, Passes
from gputui.probe.steps.tracker import StepTracker

_Tensor, _dispatch_modes = torch.Tensor, torch._C._len_torch_dispatch_stack
_LOSS, _UNREAD = Grade.LOSS, Grade.UNREAD


class Shortcut:
    def __init__(
        self,
        tracker: StepTracker,
        passes: Passes,
        account: Account,
        losses: LossFinder,
        batches: Batches,
        optimizer: Any,
        device: torch.device,
        most_passes: int,
    ) -> None:
        self._clock, self._passes, self._account = tracker.clock, passes, account
        self._losses, self._batches = losses, batches
        self._thread, self._optimizer = get_ident(), id(optimizer)
        self._device, self._gpu = device, None if device.type == "cpu" else device
        self._most_passes = most_passes
        # The tracker must see the step before one whose phases it times, and one when a copy is due.
        self._last_step, self._until = tracker.next_timed_step - 2, tracker.copy_due_at

    def backward(self, outputs: Any) -> bool:
        loss, passes = outputs[0], self._passes
        if (
            type(loss) is not _Tensor
            or len(outputs) > 1
            or passes.update_depth
            or passes.count >= self._most_passes
            or get_ident() != self._thread
            or loss.numel() != 1
            or loss.device != self._device
            or _dispatch_modes()
        ):
            return False
        factor = 1.0
        if self._losses.has_scaled:
            loss, factor = self._losses.unscaled(loss)
        passes.losses.append(tensors.keep(loss, factor, self._gpu))
        passes.count, passes.grade = passes.count + 1, _LOSS
        self._account.passes += 1
        if self._batches.epochs:
            self._batches.used()
        return True

    def before_update(self) -> bool:
        if self._passes.update_depth or get_ident() != self._thread:
            return False
        self._passes.update_depth = 1
        return True

    def after_update(self, optimizer: Any) -> bool:
        passes, clock, now = self._passes, self._clock, time.time()
        if (
            id(optimizer) != self._optimizer
            or passes.update_depth != 1
            or not passes.count
            or clock.steps >= self._last_step
            or now >= self._until
            or get_ident() != self._thread
            or type(rate := optimizer.param_groups[0].get("lr")) is not float
            or not (self._gpu or math.isfinite(sum(passes.losses)))
        ):
            return False
        clock.end_plain_step(now, passes.losses, rate, self._batches.take() if self._batches.epochs else 0)
        passes.count, passes.update_depth, passes.grade, passes.losses = 0, 0, _UNREAD, []
        self._account.updates += 1
        return True
