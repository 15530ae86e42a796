"""What each moment of a script's training loop means for its steps. hooks.py tells it when they happen."""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from gputui.probe.device import describe_weights
from gputui.probe.profiling.ownership import TorchProfiler
from gputui.probe.steps.batches import Batches
from gputui.probe.steps.tracker import StepTracker
from gputui.probe.watcher import guarded, watcher
from gputui.protocol.series import Phase, StepSeries


class Capture:
    """What a CUDA graph holds. Its replays fire no hook, and leave their losses in these tensors."""

    def __init__(self) -> None:
        self.passes: list[list[Any]] = []
        self.optimizer: Any = None


class Loop:
    """Finds a script's backward passes and updates in the calls that the hooks report."""

    def __init__(self) -> None:
        self.in_backward = False
        self.capture: Capture | None = None
        """The CUDA graph that is being captured, if any."""
        self.compiles = False
        """Whether the script has called torch.compile."""
        self._batches = Batches()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._updating: Any = None
        """The optimizer whose `step` is running."""
        self._closure_calls = 0
        self._saw_update = False
        """Whether an optimizer's hook has ever fired. Until then, a changed weight shows an update."""
        self._state_after_pass: tuple[int, int | None] | None = None
        self._scaled: deque[tuple[Any, Any, Any]] = deque(maxlen=16)
        """Losses that a GradScaler has scaled: a weak reference to the result, the loss, and the scaler."""
        self._forward_hook: Any = None

    @guarded
    def optimizer_made(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)
        watcher.optimizer_count = len(self._optimizers)
        watcher.ready_at = time.perf_counter()

    @guarded
    def before_fetch(self) -> None:
        self.catch_up()
        self._mark(Phase.OTHER, then=Phase.DATA)

    @guarded
    def catch_up(self) -> None:
        """Ends the step if the script has updated its weights without a hook firing."""
        if watcher.tracker and watcher.tracker.backward_passes and not (self._saw_update or self.capture):
            self._notice_silent_update(watcher.tracker)

    @guarded
    def after_fetch(self, iterator: Any, batch: Any) -> None:
        self._mark(Phase.DATA, then=Phase.FORWARD)
        self._batches.fetched(iterator, batch)

    @guarded
    def scaled(self, scaler: Any, loss: Any, scaled: Any) -> None:
        if scaled is not loss and isinstance(loss, torch.Tensor):
            self._scaled.append((weakref.ref(scaled), loss.detach(), scaler))

    @guarded
    def before_backward(self, tensors: Any) -> None:
        tensors = (tensors,) if isinstance(tensors, torch.Tensor) else tensors
        if not isinstance(tensors, (list, tuple)) or not tensors or not isinstance(tensors[0], torch.Tensor):
            return
        losses = [self._unscaled(tensor) for tensor in tensors if tensor.numel() == 1]
        if self.capture:
            self.capture.passes.append([loss.detach() for loss in losses])
            return
        tracker = watcher.tracker or watcher.start(tensors[0].device)
        if tracker and not (tracker.clock.on_device or tensors[0].is_cpu):
            tracker = watcher.move(tensors[0].device)
        if tracker:
            self._add_pass(tracker, losses)
            self._mark(Phase.FORWARD, then=Phase.BACKWARD)

    @guarded
    def after_backward(self) -> None:
        tracker = watcher.tracker
        if tracker is None or self.capture:
            return
        if not self._saw_update:
            self._state_after_pass = self._weight_state()
        if tracker.times_phases:
            tracker.clock.mark(Phase.BACKWARD)
            tracker.clock.send_arrived()
        if not (self._optimizers or self._updating or self._saw_update):
            self._end_update(tracker, None)
        elif tracker.times_phases:
            self._await_forward()

    @guarded
    def before_update(self, optimizer: Any) -> None:
        self._saw_update = True
        if self._updating is None:  # An optimizer may wrap another.
            self._updating, self._closure_calls = optimizer, 0
            self._mark(Phase.OTHER, then=Phase.OPTIMIZER)

    @guarded
    def after_update(self, optimizer: Any) -> None:
        if optimizer is not self._updating:
            return
        self._updating = None
        if self.capture:
            self.capture.optimizer = self.capture.optimizer or optimizer
        elif tracker := watcher.tracker:
            self._mark(Phase.OPTIMIZER)
            self._end_update(tracker, optimizer)

    @guarded
    def after_scaler_step(self, optimizer: Any) -> None:
        """Ends a step that the scaler has skipped. After an overflow it never calls the optimizer."""
        tracker = watcher.tracker
        if tracker and tracker.backward_passes and not self.capture:
            self._saw_update = True
            tracker.values[StepSeries.SKIPPED] = 1
            self._end_update(tracker, getattr(optimizer, "optimizer", optimizer))

    @guarded
    def after_replay(self, capture: Capture) -> None:
        device = next((loss.device for losses in capture.passes for loss in losses), None)
        tracker = watcher.tracker or (watcher.start(device) if device else None)
        if tracker is None or self.capture:
            return
        for losses in capture.passes:
            self._add_pass(tracker, losses)
        if not self._saw_update:
            self._state_after_pass = self._weight_state()
        if capture.optimizer or not self._optimizers:
            self._end_update(tracker, capture.optimizer)

    @guarded
    def profiler_starts(self) -> None:
        if not TorchProfiler.ours_is_starting:
            TorchProfiler.held_by_script = True
            if watcher.tracker and watcher.tracker.clock.profile_session:
                watcher.tracker.clock.profile_session.give_way()

    def stop_awaiting_forward(self) -> None:
        if self._forward_hook:
            self._forward_hook.remove()
            self._forward_hook = None

    def _add_pass(self, tracker: StepTracker, losses: list[Any]) -> None:
        if not self._saw_update:
            self._notice_silent_update(tracker)
        if self._updating is not None:
            # A line search calls its closure again and again. The step's loss is the first, as in torch.
            self._closure_calls += 1
            if self._closure_calls > 1:
                return
        self._batches.used()
        tracker.add_backward([watcher.scalar(loss) for loss in losses])

    def _notice_silent_update(self, tracker: StepTracker) -> None:
        """Ends the step if a weight has changed. Compiled optimizers and updates by hand fire no hook."""
        before, now = self._state_after_pass, self._weight_state()
        if before is not None and before != now:
            self._state_after_pass = now
            self._end_update(tracker, next(iter(self._optimizers), None))

    def _weight_state(self) -> tuple[int, int | None] | None:
        """The versions of a weight and of its gradient.

        An update through `.data` shows only in the latter.
        """
        weight = next((weight for weight in self._weights() if weight.requires_grad), None)
        if weight is None:
            return None
        return weight._version, None if weight.grad is None else weight.grad._version

    def _end_update(self, tracker: StepTracker, optimizer: Any) -> None:
        if watcher.manual or not tracker.backward_passes:
            return
        if not tracker.has_stepped:
            watcher.facts(describe_weights(self._weights())._replace(item="samples"))
        alone = optimizer is None or len(self._optimizers) < 2
        if not alone:
            tracker.begin_update(id(optimizer))
        if samples := self._batches.take():
            tracker.values[StepSeries.SAMPLES] = tracker.values.get(StepSeries.SAMPLES, 0) + samples
        if optimizer is not None and StepSeries.LR not in tracker.values:
            rate = optimizer.param_groups[0].get("lr")
            if isinstance(rate, torch.Tensor) and alone:
                tracker.add_scalar(StepSeries.LR, watcher.scalar(rate))
            elif isinstance(rate, (int, float)):
                tracker.values[StepSeries.LR] = rate
        tracker.end_update(id(optimizer), alone)
        if tracker.times_phases:
            self._await_forward()
        tracker.clock.begin(Phase.FORWARD)

    def _unscaled(self, tensor: Any) -> Any:
        """The loss as it was before a GradScaler scaled it."""
        if not self._scaled:
            return tensor
        for entry in self._scaled:
            if entry[0]() is tensor:
                self._scaled = deque((other for other in self._scaled if other is not entry), 16)
                return entry[1]
        scaler = self._scaled[-1][2]
        self._scaled.clear()
        return tensor.detach() / scaler._scale

    def _weights(self) -> Iterator[Any]:
        groups = (group for optimizer in self._optimizers for group in getattr(optimizer, "param_groups", ()))
        return (weight for group in groups for weight in group["params"])

    def _mark(self, phase: Phase, then: str = "") -> None:
        tracker = watcher.tracker
        if tracker and tracker.times_phases and not self.capture:
            tracker.clock.mark(phase, then=then)

    def _await_forward(self) -> None:
        """Hooks the next forward pass, so that what the script does before it is not counted as part of it.

        The hook removes itself at once. torch.compile would trace it, so there it is left out.
        """
        if not (self._forward_hook or self.compiles):
            self._forward_hook = register_module_forward_pre_hook(self._on_forward)

    def _on_forward(self, module: Any, inputs: Any) -> None:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.stop_awaiting_forward()
            self._mark(Phase.OTHER, then=Phase.FORWARD)
