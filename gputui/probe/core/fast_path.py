"""Low-overhead hooks for the usual step: one thread, known optimizers, and `backward` from a scalar loss.

Between two steps the script's own work empties the CPU's caches, so each line here costs ten times what it
would in a tight loop, and calls are avoided. It announces no event. It keeps the same state as the full path,
so that one can take over at any moment: a method that returns False has changed nothing.
"""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from threading import get_ident
from typing import Any

from torch import Tensor, is_grad_enabled, where
from torch.optim import Optimizer

from gputui.probe.core.backward.accumulation import Accumulation, divisor_of
from gputui.probe.core.backward.losses import LossFinder
from gputui.probe.core.backward.passes import BackwardKind
from gputui.probe.core.recording import Recording
from gputui.probe.core.script import Script
from gputui.probe.core.steps.loss_buffer import SLOTS, LossBuffer
from gputui.probe.core.steps.tracker import COPY_EVERY_S, LONG_STEP_S, StepTracker
from gputui.protocol.series import StepSeries
from gputui.torch_private.core import count_dispatch_modes, is_in_torch_func, set_grad_enabled

# Looking up an enum's member is slow.
_LOSS, _UNREAD = BackwardKind.LOSS, BackwardKind.UNREAD
_LR, _SAMPLES = StepSeries.LR, StepSeries.SAMPLES


class FastPath:
    def __init__(
        self, recording: Recording, script: Script, losses: LossFinder, groups: Mapping[int, Accumulation]
    ) -> None:
        self.is_on = False
        """Only `enter` and `leave` set it. The hooks call the methods below only while it is true."""
        self._recording, self._losses, self._groups = recording, losses, groups
        self._batches, self._optimizers = script.batches, script.optimizers

    def enter(self, tracker: StepTracker, alone: Optimizer | None, most_passes: int, last_step: int) -> None:
        """Takes the steps up to `last_step`. `alone` is the optimizer, unless several take turns."""
        recording = self._recording
        self._passes, self._thread = recording.passes.current(), get_ident()
        self._lock, self._account = recording.lock, recording.open_account()
        self._tracker, self._clock = tracker, tracker.clock
        self._alone = None if alone is None else id(alone)
        self._most_passes, self._last_step = most_passes, last_step
        groups = self._groups.values() if alone is None else [self._groups[id(alone)]]
        self._accumulates = any(group.usual_size > 1 for group in groups)
        self._device_index = recording.gpu.index if recording.gpu else -1
        if recording.gpu and self._clock.slots is None:
            self._clock.slots = LossBuffer(self._losses.dtype, recording.gpu)
        self._slots = self._clock.slots
        self._slot: int | None = None
        """That of the pass that is about to start."""
        self._used_slots: list[int] = []
        self._steps_at_entry = self._steps_at_copy = self._clock.steps
        self._copies = 0
        self._copy_due_at = tracker.copy_due_at
        tracker.is_paced = False
        self.is_on = True

    def leave(self) -> None:
        if self.is_on:
            self.is_on = False
            self._tracker.is_paced = True
            if self._alone:
                self._groups[self._alone].unseen_groups += self._clock.steps - self._steps_at_entry

    # Backward passes

    def first_gradient(self, outputs: Sequence[Any]) -> Tensor | None:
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
                or is_in_torch_func()
            ):
                return None
            self._slot = slots.written % SLOTS
            had_grad = is_grad_enabled()
            try:
                set_grad_enabled(False)
                where(slots.is_first, slots.one, loss, out=slots.pairs[self._slot])
            finally:
                set_grad_enabled(had_grad)
            slots.written += 1
            return slots.ones[self._slot]
        except Exception as error:
            self._recording.turn_off(error)
            return None

    def backward(self, outputs: Sequence[Any], gradients: Sequence[Tensor | None]) -> bool:
        passes, slots = self._passes, self._slots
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
                passes.count += 1
                passes.kind = _LOSS
                self._account.passes += 1
                self._optimizers.pass_count += 1
                if self._batches.epochs:
                    self._batches.used()
        except Exception as error:
            self._recording.turn_off(error)
        return True

    def _plain_loss(self, outputs: Sequence[Any]) -> Tensor | None:
        """The unscaled loss, if the pass is of the usual kind."""
        loss = outputs[0] if len(outputs) == 1 else None
        passes = self._passes
        if (
            type(loss) is not Tensor
            or passes.update_depth
            or passes.count >= self._most_passes
            or get_ident() != self._thread
            or loss.dim()
            or count_dispatch_modes()
            or (passes.count and not self._alone and self._may_have_been_cleared())
        ):
            return None
        if self._losses.has_scaled:
            loss = self._losses.plainly_unscaled(loss)
        if self._accumulates and not passes.count and loss is not None:
            passes.divisor = divisor_of(loss)
        return loss

    def _may_have_been_cleared(self) -> bool:
        """As when a GAN skips a batch after its first pass. Only the full path can tell."""
        for reference in tuple(self._optimizers.alive.values()):
            optimizer = reference()
            weights = optimizer.param_groups[0]["params"] if optimizer else ()
            if weights and weights[0].grad is not None:
                return False
        return True

    # Updates

    def has_open_passes(self) -> bool:
        return self._passes.count > 0

    def before_update(self, optimizer: Optimizer) -> bool:
        passes = self._passes
        if passes.update_depth or get_ident() != self._thread:
            return False
        passes.update_depth = 1
        passes.optimizer_id = id(optimizer)
        return True

    def after_update(self, optimizer: Optimizer) -> bool:
        passes, key, now = self._passes, id(optimizer), time.time()
        try:
            with self._lock:
                if passes.update_depth != 1 or get_ident() != self._thread:
                    return False
                if passes.count:
                    if (
                        type(rate := optimizer.param_groups[0].get("lr")) is not float
                        or self._clock.steps >= self._last_step
                        or (now >= self._copy_due_at and self._needs_a_full_look())
                        or not (self._end_step if key == self._alone else self._end_turn)(key, rate, now)
                    ):
                        return False
                    if now >= self._copy_due_at:
                        self._start_copy(now)
                elif not self._shares_the_passes(key):
                    return False
                passes.update_depth = 0
                self._account.updates += 1
                self._optimizers.passes_at_update[key] = self._optimizers.pass_count
        except Exception as error:
            self._recording.turn_off(error)
        return True

    def _end_step(self, key: int, rate: float, now: float) -> bool:
        """For the only optimizer. It goes straight to the clock."""
        passes, on_cpu = self._passes, self._slots is None
        loss: float = sum(passes.losses) if on_cpu else 0.0  # type: ignore[arg-type]
        if not math.isfinite(loss) or (self._accumulates and passes.count != self._groups[key].usual_size):
            return False
        samples = self._batches.take() if self._batches.epochs else 0
        if on_cpu:
            self._clock.end_fast_step_on_cpu(now, loss, rate, samples)
        else:
            self._clock.end_fast_step_on_device(now, self._used_slots, rate, samples)
            self._used_slots = []
        passes.count = 0
        passes.kind = _UNREAD
        passes.losses = []
        return True

    def _end_turn(self, key: int, rate: float, now: float) -> bool:
        """For one of several optimizers. The tracker knows when their round, and so the step, has ended."""
        tracker, group = self._tracker, self._groups.get(key)
        if self._alone or group is None or self._passes.count != group.usual_size:
            return False
        tracker.begin_update(key)
        values = tracker.values
        if _LR not in values:  # It is the step's first turn.
            if self._clock.is_profiled:  # The tracker would start the profile in a step that has no phases.
                return False
            values[_LR] = rate
        if self._batches.epochs and (samples := self._batches.take()):
            values[_SAMPLES] = values.get(_SAMPLES, 0) + samples
        group.unseen_groups += 1
        tracker.end_update(key, self._passes.take(), False, (self._clock.now(), now))
        self._used_slots = []
        return True

    def _shares_the_passes(self, key: int) -> bool:
        """Whether it updates from the passes that another has just used, as AdamW does beside Muon."""
        optimizers = self._optimizers
        return not self._alone and optimizers.passes_at_update.get(key, math.inf) < optimizers.pass_count

    def _needs_a_full_look(self) -> bool:
        """Whether the steps have grown long since the last copy, or a profile has been asked for."""
        steps = self._clock.steps - self._steps_at_copy
        return steps * LONG_STEP_S < COPY_EVERY_S or self._clock.is_profiled

    def _start_copy(self, now: float) -> None:
        self._copy_due_at = self._tracker.copy_due_at = now + COPY_EVERY_S
        self._steps_at_copy = self._clock.steps
        self._copies += 1
        self._clock.start_copy(reads_memory=self._copies % 2 == 1)
