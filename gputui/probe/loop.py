"""What each moment of a script's training loop means for its steps. hooks.py tells it when they happen."""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from gputui.probe.batches import Batches
from gputui.probe.device import describe_weights
from gputui.probe.profiling.turns import Turns
from gputui.probe.rounds import Rounds
from gputui.probe.watcher import guarded, watcher


class Capture:
    """What a CUDA graph holds. Its replays fire no hook, and leave their losses in these tensors."""

    def __init__(self) -> None:
        self.passes: list[list[Any]] = []
        self.optimizer: Any = None


class Loop:
    def __init__(self) -> None:
        self.in_backward = False
        self.capture: Capture | None = None
        self.compiles = False
        self._batches = Batches()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._updating: Any = None
        self._closure_calls = 0
        self._saw_update = False
        self._state_after_pass: tuple[int, int | None] | None = None
        self._scaled: deque[tuple[Any, Any, Any]] = deque(maxlen=16)
        self._forward_hook: Any = None

    @guarded
    def optimizer_made(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)
        watcher.ready_at = time.perf_counter()

    @guarded
    def before_fetch(self) -> None:
        self.catch_up()
        self._mark("other", then="data")

    @guarded
    def catch_up(self) -> None:
        if watcher.rounds and watcher.rounds.backward_passes and not (self._saw_update or self.capture):
            self._notice_silent_update(watcher.rounds)

    @guarded
    def after_fetch(self, iterator: Any, batch: Any) -> None:
        self._mark("data", then="forward")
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
        rounds = watcher.rounds or watcher.start(tensors[0].device)
        if rounds and not (rounds.clock.on_device or tensors[0].is_cpu):
            rounds = watcher.move(tensors[0].device)
        if rounds:
            self._add_pass(rounds, losses)
            self._mark("forward", then="backward")

    @guarded
    def after_backward(self) -> None:
        rounds = watcher.rounds
        if rounds is None or self.capture:
            return
        if not self._saw_update:
            self._state_after_pass = self._weight_state()
        if rounds.detailed:
            rounds.clock.mark("backward")
            rounds.clock.collect()
        if not (self._optimizers or self._updating or self._saw_update):
            self._end_update(rounds, None)
        elif rounds.detailed:
            self._await_forward()

    @guarded
    def before_update(self, optimizer: Any) -> None:
        self._saw_update = True
        if self._updating is None:  # An optimizer may wrap another.
            self._updating, self._closure_calls = optimizer, 0
            self._mark("other", then="optimizer")

    @guarded
    def after_update(self, optimizer: Any) -> None:
        if optimizer is not self._updating:
            return
        self._updating = None
        if self.capture:
            self.capture.optimizer = self.capture.optimizer or optimizer
        elif rounds := watcher.rounds:
            self._mark("optimizer")
            self._end_update(rounds, optimizer)

    @guarded
    def after_scaler_step(self, optimizer: Any) -> None:
        """If the gradients overflowed, the scaler has not called the optimizer at all."""
        rounds = watcher.rounds
        if rounds and rounds.backward_passes and not self.capture:
            self._saw_update = True
            rounds.values["skipped"] = 1
            self._end_update(rounds, getattr(optimizer, "optimizer", optimizer))

    @guarded
    def after_replay(self, capture: Capture) -> None:
        device = next((loss.device for losses in capture.passes for loss in losses), None)
        rounds = watcher.rounds or (watcher.start(device) if device else None)
        if rounds is None or self.capture:
            return
        for losses in capture.passes:
            self._add_pass(rounds, losses)
        if not self._saw_update:
            self._state_after_pass = self._weight_state()
        if capture.optimizer or not self._optimizers:
            self._end_update(rounds, capture.optimizer)

    @guarded
    def profiler_starts(self) -> None:
        if not Turns.ours_is_starting:
            Turns.scripts = True
            if watcher.rounds and watcher.rounds.clock.session:
                watcher.rounds.clock.session.give_way()

    def stop_awaiting_forward(self) -> None:
        if self._forward_hook:
            self._forward_hook.remove()
            self._forward_hook = None

    def _add_pass(self, rounds: Rounds, losses: list[Any]) -> None:
        if not self._saw_update:
            self._notice_silent_update(rounds)
        if self._updating is not None:
            # A line search calls its closure again and again. The step's loss is the first, as in torch.
            self._closure_calls += 1
            if self._closure_calls > 1:
                return
        self._batches.used()
        rounds.add_backward([watcher.scalar(loss) for loss in losses])

    def _notice_silent_update(self, rounds: Rounds) -> None:
        """A compiled optimizer fires no hook, and neither does a script that updates its weights by hand."""
        before, now = self._state_after_pass, self._weight_state()
        if before is not None and before != now:
            self._state_after_pass = now
            self._end_update(rounds, next(iter(self._optimizers), None))

    def _weight_state(self) -> tuple[int, int | None] | None:
        """An update through `.data` leaves no trace on the weight, but its gradient is then cleared."""
        weight = next((weight for weight in self._weights() if weight.requires_grad), None)
        if weight is None:
            return None
        return weight._version, None if weight.grad is None else weight.grad._version

    def _end_update(self, rounds: Rounds, optimizer: Any) -> None:
        if watcher.manual or not rounds.backward_passes:
            return
        if not rounds.has_stepped:
            watcher.facts(item="samples", **describe_weights(self._weights()))
        alone = optimizer is None or len(self._optimizers) < 2
        if not alone:
            rounds.begin_update(id(optimizer))
        if samples := self._batches.take():
            rounds.values["samples"] = rounds.values.get("samples", 0) + samples
        if optimizer is not None and "lr" not in rounds.values:
            rate = optimizer.param_groups[0].get("lr")
            if isinstance(rate, torch.Tensor) and alone:
                rounds.add_scalar("lr", watcher.scalar(rate))
            elif isinstance(rate, (int, float)):
                rounds.values["lr"] = rate
        rounds.end_update(id(optimizer), alone)
        if rounds.detailed:
            self._await_forward()
        rounds.clock.begin("forward")

    def _unscaled(self, tensor: Any) -> Any:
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

    def _mark(self, phase: str, then: str = "") -> None:
        rounds = watcher.rounds
        if rounds and rounds.detailed and not self.capture:
            rounds.clock.mark(phase, then=then)

    def _await_forward(self) -> None:
        """So that what the script does between steps is not counted as its forward pass.

        The hook removes itself at once. torch.compile would trace it, so there it is left out.
        """
        if not (self._forward_hook or self.compiles):
            self._forward_hook = register_module_forward_pre_hook(self._on_forward)

    def _on_forward(self, module: Any, inputs: Any) -> None:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.stop_awaiting_forward()
            self._mark("other", then="forward")
