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

from gputui.probe.steps.accumulation import divisor_of
from gputui.probe.steps.batches import Batches
from gputui.probe.steps.losses import LossFinder
from gputui.probe.steps.passes import Grade
from gputui.probe.steps.plain import SLOTS, LossSlots
from gputui.probe.steps.tracker import COPY_EVERY_S, LONG_STEP_S, StepTracker
from gputui.probe.watcher import watcher

_Tensor, _dispatch_modes = torch.Tensor, torch._C._len_torch_dispatch_stack
_is_grad_enabled, _set_grad_enabled = torch.is_grad_enabled, torch._C._set_grad_enabled
_in_torch_func, _where = torch._C._are_functorch_transforms_active, torch.where
_LOSS, _UNREAD = Grade.LOSS, Grade.UNREAD


class Shortcut:
    def __init__(
        self,
        tracker: StepTracker,
        losses: LossFinder,
        batches: Batches,
        optimizer: Any,
        most_passes: int,
        usual_passes: int,
        most_steps: int,
    ) -> None:
        self.passes, self.thread = watcher.passes.current(), get_ident()
        self._lock, self._account = watcher.lock, watcher.open_account()
        self._tracker, self._clock = tracker, tracker.clock
        self._losses, self._batches = losses, batches
        self._optimizer, self._most_passes = id(optimizer), most_passes
        self._group_size = usual_passes if usual_passes > 1 else 0
        """How many passes it accumulates, if it does."""
        self._device_index = watcher.gpu.index if watcher.gpu else -1
        if watcher.gpu and self._clock.slots is None:
            self._clock.slots = LossSlots(losses.dtype, watcher.gpu)
        self._slots = self._clock.slots
        self._slot: int | None = None
        """That of the pass that is about to start."""
        self._used_slots: list[int] = []
        self._copies, self._steps_at_copy = 0, self._clock.steps
        # The tracker must see the step before one whose phases it times.
        self._last_step = min(tracker.next_timed_step - 2, self._clock.steps + most_steps - 1)
        self._until = tracker.copy_due_at

    def first_gradient(self, outputs: Any) -> torch.Tensor | None:
        """On a GPU, the 1 that a backward pass starts from, or None to let torch make it.

        torch would launch a kernel to write it. The one that is launched here also copies the loss.
        """
        slots = self._slots
        try:
            loss = self._plain_loss(outputs) if slots else None
            if (
                loss is None
                or slots is None
                or loss.dtype is not slots.dtype
                or outputs[0].dtype is not slots.dtype
                or not outputs[0].requires_grad
                or loss.get_device() != self._device_index
                or slots.written - slots.copied >= SLOTS // 2
                or _in_torch_func()
            ):
                return None
            self._slot, had_grad = slots.written % SLOTS, _is_grad_enabled()
            try:
                _set_grad_enabled(False)
                _where(slots.is_first, slots.one, loss, out=slots.pairs[self._slot])
            finally:
                _set_grad_enabled(had_grad)
            slots.written += 1
            return slots.ones[self._slot]
        except Exception as error:
            watcher.turn_off(error)
            return None

    def backward(self, outputs: Any, gradients: Any) -> bool:
        passes, slots = self.passes, self._slots
        try:
            with self._lock:
                if slots:
                    slot, self._slot = self._slot, None
                    if slot is None or gradients[0] is not slots.ones[slot]:
                        return False
                    self._used_slots.append(slot)
                    passes.losses.append(slots.losses[slot])
                else:
                    loss = self._plain_loss(outputs)
                    if loss is None or not loss.is_cpu or id(gradients[0]) == self._losses.given_gradient:
                        return False
                    passes.losses.append(loss.item())
                passes.count, passes.grade = passes.count + 1, _LOSS
                self._account.passes += 1
                if self._batches.epochs:
                    self._batches.used()
        except Exception as error:
            watcher.turn_off(error)
        return True

    def _plain_loss(self, outputs: Any) -> torch.Tensor | None:
        """The unscaled loss, if the pass is of the usual kind."""
        loss = outputs[0] if len(outputs) == 1 else None
        if (
            type(loss) is not _Tensor
            or self.passes.update_depth
            or self.passes.count >= self._most_passes
            or get_ident() != self.thread
            or loss.dim()
            or _dispatch_modes()
        ):
            return None
        if self._losses.has_scaled:
            loss = self._losses.plainly_unscaled(loss)
        if self._group_size and not self.passes.count and loss is not None:
            self.passes.divisor = divisor_of(loss)
        return loss

    def after_update(self, optimizer: Any) -> bool:
        passes, clock, now, on_cpu = self.passes, self._clock, time.time(), self._slots is None
        try:
            with self._lock:
                if (
                    id(optimizer) != self._optimizer
                    or passes.update_depth != 1
                    or not passes.count
                    or (self._group_size and passes.count != self._group_size)
                    or clock.steps >= self._last_step
                    or (now >= self._until and self._is_for_the_tracker())
                    or get_ident() != self.thread
                    or type(rate := optimizer.param_groups[0].get("lr")) is not float
                    or (on_cpu and not math.isfinite(sum(passes.losses)))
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
