"""The usual step by the shortest way: one thread, one optimizer, and `backward` from a plain scalar.

Between two steps the script's own work empties the CPU's caches, so each line here costs ten times what it
would in a tight loop, and calls are avoided. A shortcut keeps the same state as the Loop, which hands one
out after a step of this kind. A method that returns False has changed nothing, and the Loop takes over.
"""

from __future__ import annotations

import math
import time
from threading import get_ident
from typing import Any

import torch

from gputui.probe.steps import tensors
from gputui.probe.steps.batches import Batches
from gputui.probe.steps.losses import LossFinder
from gputui.probe.steps.passes import Grade
from gputui.probe.steps.plain import SLOTS, LossSlots
from gputui.probe.steps.tracker import COPY_EVERY_S, LONG_STEP_S, StepTracker
from gputui.probe.watcher import watcher

_Tensor, _dispatch_modes = torch.Tensor, torch._C._len_torch_dispatch_stack
_is_grad_enabled, _set_grad_enabled, _negate = torch.is_grad_enabled, torch._C._set_grad_enabled, torch.neg
_LOSS, _UNREAD = Grade.LOSS, Grade.UNREAD


class Shortcut:
    def __init__(
        self, tracker: StepTracker, losses: LossFinder, batches: Batches, optimizer: Any, most_passes: int
    ) -> None:
        self.passes, self.thread = watcher.passes.current(), get_ident()
        self._lock, self._account = watcher.lock, watcher.open_account()
        self._tracker, self._clock = tracker, tracker.clock
        self._losses, self._batches = losses, batches
        self._optimizer, self._most_passes = id(optimizer), most_passes
        self._device_index = watcher.gpu.index if watcher.gpu else -1
        if watcher.gpu and self._clock.slots is None:
            self._clock.slots = LossSlots(torch.zeros(SLOTS, dtype=losses.dtype, device=watcher.gpu))
        self._slots = self._clock.slots
        self._used_slots: list[int] = []
        self._copies, self._steps_at_copy = 0, self._clock.steps
        # The tracker must see the step before one whose phases it times.
        self._last_step, self._until = tracker.next_timed_step - 2, tracker.copy_due_at

    def backward(self, outputs: Any) -> bool:
        loss, passes, slots = outputs[0], self.passes, self._slots
        try:
            with self._lock:
                if (
                    type(loss) is not _Tensor
                    or len(outputs) > 1
                    or passes.update_depth
                    or passes.count >= self._most_passes
                    or get_ident() != self.thread
                    or loss.dim()
                    or not (loss.is_cpu if slots is None else loss.get_device() == self._device_index)
                    or _dispatch_modes()
                ):
                    return False
                if self._losses.has_scaled:
                    if not self._losses.is_plainly_scaled(loss):
                        return False
                    loss, _ = self._losses.unscaled(loss)
                if slots is None:
                    passes.losses.append(loss.item())
                elif loss.dtype is slots.dtype and slots.written - slots.copied < SLOTS // 2:
                    # Launching a negation takes the host less time than a copy does.
                    index, had_grad = slots.written % SLOTS, _is_grad_enabled()
                    try:
                        _set_grad_enabled(False)
                        _negate(loss, out=slots.views[index])
                    finally:
                        _set_grad_enabled(had_grad)
                    slots.written += 1
                    self._used_slots.append(index)
                    passes.losses.append(slots.scaled[index])
                else:
                    passes.losses.append(tensors.keep(loss, 1.0, watcher.gpu))  # The Loop will end this step.
                passes.count, passes.grade = passes.count + 1, _LOSS
                self._account.passes += 1
                if self._batches.epochs:
                    self._batches.used()
        except Exception as error:
            watcher.turn_off(error)
        return True

    def after_update(self, optimizer: Any) -> bool:
        passes, clock, now, on_cpu = self.passes, self._clock, time.time(), self._slots is None
        try:
            with self._lock:
                if (
                    id(optimizer) != self._optimizer
                    or passes.update_depth != 1
                    or not passes.count
                    or clock.steps >= self._last_step
                    or (now >= self._until and self._is_for_the_tracker())
                    or get_ident() != self.thread
                    or type(rate := optimizer.param_groups[0].get("lr")) is not float
                    or not (
                        math.isfinite(sum(passes.losses)) if on_cpu else len(self._used_slots) == passes.count
                    )
                ):
                    return False
                samples = self._batches.take() if self._batches.epochs else 0
                if on_cpu:
                    clock.end_plain_step_on_cpu(now, sum(passes.losses), rate, samples)
                else:
                    clock.end_plain_step_on_device(now, self._used_slots, rate, samples)
                    self._used_slots = []
                passes.count, passes.update_depth, passes.grade, passes.losses = 0, 0, _UNREAD, []
                self._account.updates += 1
                if now >= self._until:
                    self._start_copy(now)
        except Exception as error:
            watcher.turn_off(error)
        return True

    def _is_for_the_tracker(self) -> bool:
        """Whether the steps have grown long since the last copy, or a profile has been asked for."""
        steps = self._clock.steps - self._steps_at_copy
        return steps * LONG_STEP_S < COPY_EVERY_S or self._clock.is_asked_to_profile

    def _start_copy(self, now: float) -> None:
        self._until = self._tracker.copy_due_at = now + COPY_EVERY_S
        self._steps_at_copy, self._copies = self._clock.steps, self._copies + 1
        self._clock.start_copy(reads_memory=self._copies % 2 == 1)
