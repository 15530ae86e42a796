"""Replays an optimizer's update, with one graph for each group of weights.

It stands in for the method by which torch's optimizers gather a group's tensors. After a replay it gathers
none, so that the rest of `step` has nothing to do, while closures and hooks run as ever. The optimizer's own
settings and state stay as a checkpoint would have them without it.
"""

from __future__ import annotations

import weakref
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gputui.capture.graphs import GraphPool
from gputui.protocol.failures import reraise_if_the_scripts
from gputui.protocol.speedups import SpeedUp
from gputui.speedups.budgets import RecheckTimer
from gputui.speedups.check.slots import Slots
from gputui.speedups.check.updates import DetachedUpdate, updates_agree
from gputui.speedups.switchboard import Switchboard
from gputui.torch_private import speedups as private
from gputui.torch_tools.own_work import own_work
from gputui.torch_tools.patching import is_compiling, never_compiled

_MOST_VALUES = 30_000_000
"""The update of more keeps the GPU busy by itself."""
_STEADY_UPDATES = 3
_MOST_WASTED_CAPTURES, _REPLAYS_THAT_PAY = 3, 50
_gradient_of = attrgetter("grad")


def take_over(optimizer: Optimizer, board: Switchboard) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    is_torchs = type(optimizer).__module__.startswith("torch.optim.") and hasattr(
        optimizer, private.GATHER_GROUP
    )
    can_be_captured = "capturable" in optimizer.defaults or isinstance(optimizer, torch.optim.SGD)
    can_be_captured = can_be_captured and not optimizer.defaults.get("differentiable")
    are_plain = all(type(weight) is torch.nn.Parameter and weight.is_floating_point() for weight in weights)
    devices = {weight.device for weight in weights}
    is_small = sum(weight.numel() for weight in weights if weight.requires_grad) <= _MOST_VALUES
    is_on_one_gpu = len(devices) == 1 and devices.pop().type == GraphPool.device_type
    if is_torchs and can_be_captured and are_plain and is_small and is_on_one_gpu:
        vars(optimizer)[private.GATHER_GROUP] = _Gatherer(optimizer, board)


class _Gatherer:
    def __init__(self, optimizer: Optimizer, board: Switchboard) -> None:
        self._optimizer, self._board = weakref.ref(optimizer), board
        self._graphs: dict[int, _UpdateGraph] = {}
        """By the id of a group."""
        self._updates_to_wait = _STEADY_UPDATES
        self._wasted_captures = 0
        self._recheck = RecheckTimer()

    @never_compiled
    def __call__(self, group: dict[str, Any], *lists: Any, **options: Any) -> Any:
        optimizer: Any = self._optimizer()
        if SpeedUp.REPLAY not in self._board.wanted:
            self._graphs.clear()
        elif self._board.is_on(SpeedUp.REPLAY) and not (
            is_compiling() or hasattr(optimizer, "found_inf") or private.is_capturing()
        ):
            try:
                if self._has_replayed(optimizer, group):
                    return False
            except Exception as error:
                reraise_if_the_scripts(error)
                del vars(optimizer)[private.GATHER_GROUP]
        return getattr(type(optimizer), private.GATHER_GROUP)(optimizer, group, *lists, **options)

    def _has_replayed(self, optimizer: Optimizer, group: dict[str, Any]) -> bool:
        graph = self._graphs.get(id(group))
        if graph is None or not graph.fits(optimizer, group):
            if graph is not None and graph.misses < _STEADY_UPDATES:
                graph.misses += 1
                return False
            graph = self._capture(optimizer, group, graph)
            if graph is None:
                return False
        elif not self._recheck.is_due:
            graph.replay(group)
            return True
        self._board.leave_step_untimed()
        with self._recheck.spending():
            if graph.replay_and_check(optimizer, group):
                self._board.use(SpeedUp.REPLAY)
            else:
                del vars(optimizer)[private.GATHER_GROUP]
                self._board.notify(SpeedUp.REPLAY, "leaves out the update, as it differed from the plain one")
        return True

    def _capture(
        self, optimizer: Optimizer, group: dict[str, Any], old: _UpdateGraph | None
    ) -> _UpdateGraph | None:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        has_state = all(optimizer.state.get(weight) for weight in weights) or not (
            group.get("momentum") or "capturable" in group
        )
        self._updates_to_wait -= 1
        if not (weights and has_state) or self._updates_to_wait > 0 or private.is_profiler_on():
            return None
        if old is not None:
            self._wasted_captures = 0 if old.replays >= _REPLAYS_THAT_PAY else self._wasted_captures + 1
        if self._wasted_captures >= _MOST_WASTED_CAPTURES:
            del vars(optimizer)[private.GATHER_GROUP]
            return None
        if not self._board.set_ups.take_a_turn():
            return None
        groups = set(map(id, optimizer.param_groups))
        self._graphs = {key: graph for key, graph in self._graphs.items() if key in groups}
        self._graphs[id(group)] = graph = _UpdateGraph(optimizer, group, weights)
        return graph


class _UpdateGraph:
    def __init__(self, optimizer: Optimizer, group: dict[str, Any], weights: list[Tensor]) -> None:
        self.replays = self.misses = 0
        self._weights, self._state = weights, optimizer.state
        self._idle = [weight for weight in group["params"] if weight.grad is None]
        kept = [value for weight in weights for value in optimizer.state.get(weight, {}).values()]
        self._tensors = [*weights, *filter(torch.is_tensor, kept)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        device = weights[0].device
        # A schedule changes the rate at each step, so the graph reads it from the device where it can.
        has_free_rate = ("capturable" in group or group.get("fused")) and not torch.is_tensor(group["lr"])
        self._rate = group["lr"]
        self._rate_on_device = (
            torch.full((), self._rate, dtype=torch.float32, device=device) if has_free_rate else None
        )
        settings = {"capturable": True} if "capturable" in group else {}
        self._slots = _slots_of(optimizer, group, weights, leaves_out="lr" if has_free_rate else None)
        stand_ins = [weight.detach() for weight in weights]
        self._gradients = [torch.empty_like(weight) for weight in stand_ins]
        for stand_in, gradient in zip(stand_ins, self._gradients):
            stand_in.grad = gradient
        states = [dict(optimizer.state.get(weight, {})) for weight in weights]
        # Most optimizers count their steps on the host. The graph keeps the same counts on the device.
        counting = [state for state in states if "step" in state and state["step"].device != device]
        self._host_steps = [state["step"] for state in counting]
        for state in counting:
            state["step"] = state["step"].to(device)
        self._device_steps = [state["step"] for state in counting]
        self._step = self._first_step()
        self._one = torch.tensor(1.0, device="cpu")
        rate = {} if self._rate_on_device is None else {"lr": self._rate_on_device}
        self._update = DetachedUpdate(optimizer, {**group, **settings, **rate}, stand_ins, states)
        with own_work.extra_pass():
            self._graph, _ = GraphPool(device).capture(self._update.run)

    def fits(self, optimizer: Optimizer, group: dict[str, Any]) -> bool:
        return (
            optimizer.state is self._state
            and self._slots.are_unchanged()
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and all(weight.grad is None for weight in self._idle)
            and not any(map(is_, map(_gradient_of, self._weights), [None] * len(self._weights)))
        )

    def replay(self, group: dict[str, Any]) -> None:
        private.copy_all(self._gradients, list(map(_gradient_of, self._weights)))
        if self._rate_on_device is not None and group["lr"] != self._rate:
            self._rate = group["lr"]
            self._rate_on_device.fill_(self._rate)
        if self._first_step() != self._step:  # There have been plain updates.
            private.copy_all(self._device_steps, self._host_steps)
        self._graph.replay()
        if self._host_steps:
            private.add_to_all(self._host_steps, self._one, alpha=1.0)
            self._step = self._first_step()
        torch.autograd.graph.increment_version(self._weights)
        self.replays += 1
        self.misses = 0

    def replay_and_check(self, optimizer: Optimizer, group: dict[str, Any]) -> bool:
        """If it differs from the plain update, the script gets that one's results."""
        plain = DetachedUpdate.on_copies(optimizer, group, self._weights)
        before = [weight.clone() for weight in plain.weights]
        plain.run()
        self.replay(group)
        if updates_agree(before, self._weights, plain.weights):
            return True
        for weight, expected, state in zip(self._weights, plain.weights, plain.states):
            weight.detach().copy_(expected)
            if state:
                optimizer.state[weight].update(state)
        return False

    def _first_step(self) -> float | None:
        return self._host_steps[0].item() if self._host_steps else None


def _slots_of(
    optimizer: Optimizer, group: dict[str, Any], weights: list[Tensor], leaves_out: str | None
) -> Slots:
    slots = Slots()
    states = [optimizer.state[weight] for weight in weights if weight in optimizer.state]
    for container in (group, group["params"], optimizer.state, *states):
        slots.add_size(container)
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            if container is not group or key != leaves_out:
                slots.add(container, key, value)
    return slots
