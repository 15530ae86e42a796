"""fused_optimizer: the same update in one kernel, in place of several for each weight."""

from __future__ import annotations

import inspect
import itertools
from typing import Any

import torch
from torch.optim import Optimizer

from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.protocol.speedups import SpeedUp
from gputui.speedups.budgets import RecheckTimer
from gputui.speedups.check.updates import DetachedUpdate, updates_agree
from gputui.speedups.switchboard import Switchboard

_HAVE_ONE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_FUSED: dict[str, Any] = {"fused": True, "foreach": None}
_OTHER_LAYOUTS = (
    "a weight lies in memory otherwise than its gradient, as a slice does, and the kernel would mix them up"
)
_MOST_VALUES_COMPARED = 20_000_000


class Fusing:
    """For one optimizer, which it does not keep alive."""

    def __init__(self, board: Switchboard) -> None:
        self._board = board
        self._fits: bool | None = None
        self._own_settings: list[dict[str, Any]] = []
        """While it is fused here, what each of its groups had."""
        self._layouts: list[tuple[torch.Tensor, tuple[int, ...]]] = []
        """Each weight that has a layout, and its strides when it was fused."""
        self._weight_count = 0
        self._is_checked = False
        self._recheck = RecheckTimer()

    def before_update(self, optimizer: Optimizer) -> None:
        """A script may set gradients of its own, lay its weights out anew, or add some."""
        if not self._own_settings:
            return
        if sum(
            len(group["params"]) for group in optimizer.param_groups
        ) != self._weight_count or _lacks_momentum(optimizer):
            self._take_back(optimizer)
            self._fits = None  # It is looked at again after this update.
        for weight, strides in self._layouts:
            gradient = weight.grad
            if gradient is not None and not (_lies_like(gradient, strides) and _lies_like(weight, strides)):
                self._board.turn_off(SpeedUp.FUSED_OPTIMIZER, _OTHER_LAYOUTS)
                self._take_back(optimizer)
                return

    def after_update(self, optimizer: Optimizer) -> None:
        """The gradients are still there, even those of a closure."""
        board = self._board
        if self._fits is None:
            self._fits = board.fits(SpeedUp.FUSED_OPTIMIZER, reason := why_not(optimizer))
            if reason and self._is_checked:
                board.turn_off(SpeedUp.FUSED_OPTIMIZER, reason)
        is_on = self._fits and board.is_on(SpeedUp.FUSED_OPTIMIZER)
        if is_on and self._recheck.is_due and board.set_ups.take_a_turn():
            self._is_checked = True
            with self._recheck.spending():
                if reason := _disagreement(optimizer):
                    board.turn_off(SpeedUp.FUSED_OPTIMIZER, reason)
                    is_on = False
        if is_on and self._is_checked and not self._own_settings:
            self._fuse(optimizer)
            board.use(SpeedUp.FUSED_OPTIMIZER)
        elif self._own_settings and not is_on:
            self._take_back(optimizer)

    def _fuse(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        self._own_settings = [{name: group.get(name) for name in _FUSED} for group in groups]
        self._layouts = [
            (weight, weight.stride()) for group in groups for weight in group["params"] if weight.dim()
        ]
        self._weight_count = sum(len(group["params"]) for group in groups)
        _set(optimizer, [_FUSED] * len(groups))

    def _take_back(self, optimizer: Optimizer) -> None:
        _set(optimizer, self._own_settings)
        self._own_settings, self._layouts = [], []


def _lacks_momentum(optimizer: Optimizer) -> bool:
    """Fused SGD raises unless all the weights of a group have their momentum, or none."""
    groups = (group for group in optimizer.param_groups if group.get("momentum"))
    weights = (weight for group in groups for weight in group["params"] if weight.requires_grad)
    return any(optimizer.state.get(weight, {}).get("momentum_buffer") is None for weight in weights)


def _set(optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
    """A fused update counts its steps on the weights' device."""
    for group, own in zip(optimizer.param_groups, settings):
        group.update(own)
        for weight in group["params"]:
            if "step" in (state := optimizer.state.get(weight, {})):
                is_on_the_device = group["fused"] or group.get("capturable")
                state["step"] = state["step"].to(weight.device if is_on_the_device else "cpu")


def _disagreement(optimizer: Optimizer) -> str | None:
    """Makes the next update both ways, on copies of some weights."""
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        totals = itertools.accumulate(sorted(weight.numel() for weight in weights))
        weights = [
            weight
            for weight, total in zip(sorted(weights, key=torch.numel), totals)
            if total <= _MOST_VALUES_COMPARED
        ]
        updates = [DetachedUpdate.on_copies(optimizer, group, weights) for _ in range(2)]
        try:
            for update, settings in zip(updates, (_FUSED, {"fused": None})):
                _set(update.optimizer, [settings])
                update.run()
        except Exception as error:
            reraise_if_the_scripts(error)
            return f"it raised {one_line(error)}"
        if not updates_agree(weights, updates[0].weights, updates[1].weights):
            return "its update differs from the plain one"
    return None


def why_not(optimizer: Optimizer) -> str | None:
    if not _is_torchs(optimizer):
        return f"{type(optimizer).__name__} has no fused form"
    groups = optimizer.param_groups
    if all(group.get("fused") for group in groups):
        return "the script already uses it"
    if any(group.get("differentiable") or torch.is_tensor(group["lr"]) for group in groups):
        return "the optimizer is differentiable, or its learning rate is a tensor"
    weights = [weight for group in groups for weight in group["params"]]
    if _lacks_momentum(optimizer):
        return "fused SGD with momentum raises if a weight gets its first gradient late"
    if not all(map(_can_be_fused, weights)):
        return "some weights are sparse, complex or sharded, or on neither a CPU nor an NVIDIA GPU"
    for weight in weights:
        partners = [weight.grad, *optimizer.state.get(weight, {}).values()]
        laid_out = [
            value for value in partners if isinstance(value, torch.Tensor) and value.shape == weight.shape
        ]
        # A slice's gradient and state are dense, and so have the layout of a new tensor like it.
        if not all(
            _lies_like(tensor, weight.stride())
            for tensor in [torch.empty_like(weight, device="meta"), *laid_out]
        ):
            return _OTHER_LAYOUTS
    return None


def _lies_like(tensor: torch.Tensor, strides: tuple[int, ...]) -> bool:
    """The stride of an axis of length 1 means nothing."""
    if tensor.is_sparse:
        return False
    own = tensor.stride()
    return own == strides or all(
        size == 1 or stride == other for size, stride, other in zip(tensor.shape, own, strides)
    )


def _is_torchs(optimizer: Optimizer) -> bool:
    """A subclass with a `step` of its own may not know of the fused form."""
    step = inspect.unwrap(type(optimizer).step)
    return any(step is inspect.unwrap(kind.step) for kind in _HAVE_ONE)


def _can_be_fused(weight: torch.Tensor) -> bool:
    is_plain = type(weight) in (torch.nn.Parameter, torch.Tensor) and weight.is_floating_point()
    has_a_dense_gradient = weight.grad is None or not weight.grad.is_sparse
    return is_plain and has_a_dense_gradient and weight.device.type in ("cpu", "cuda")
