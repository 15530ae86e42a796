"""fused_optimizer: the same update in one kernel, in place of several for each weight."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from gputui.protocol.notices import Topic

_HAVE_ONE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_OTHER_LAYOUTS = (
    "a weight lies in memory otherwise than its gradient, as a slice does, and the kernel would mix them up"
)
_layouts: weakref.WeakKeyDictionary[Optimizer, list[tuple[torch.Tensor, tuple[int, ...]]]] = (
    weakref.WeakKeyDictionary()
)
"""By optimizer that was fused here, each weight that has a layout, and its strides at that time."""


def why_not(optimizer: Optimizer) -> str | None:
    if not _is_torchs(optimizer):
        return f"{type(optimizer).__name__} has no fused form"
    groups = optimizer.param_groups
    if all(group.get("fused") for group in groups):
        return "the script already uses it"
    if any(group.get("differentiable") or torch.is_tensor(group["lr"]) for group in groups):
        return "the optimizer is differentiable, or its learning rate is a tensor"
    weights = [weight for group in groups for weight in group["params"]]
    if any(group.get("momentum") for group in groups) and _some_start_later(weights):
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


def apply(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group.update(fused=True, foreach=None)
    for weight, state in optimizer.state.items():  # From a checkpoint.
        if "step" in state:
            state["step"] = state["step"].to(weight.device)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    _layouts[optimizer] = [(weight, weight.stride()) for weight in weights if weight.dim()]


def check_the_layouts(optimizer: Optimizer, notify: Callable[[Topic, str], None]) -> None:
    """Call it before each update. A script may set gradients of its own, or lay its weights out anew."""
    for weight, strides in _layouts.get(optimizer, ()):
        gradient = weight.grad
        if gradient is None or (_lies_like(gradient, strides) and _lies_like(weight, strides)):
            continue
        del _layouts[optimizer]
        for group in optimizer.param_groups:
            group["fused"] = None
        for state in optimizer.state.values():
            if "step" in state and not any(group.get("capturable") for group in optimizer.param_groups):
                state["step"] = state["step"].cpu()
        notify(Topic.SPEEDUP_NOT_APPLIED, f"fused_optimizer was taken back: {_OTHER_LAYOUTS}.")
        return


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


def _some_start_later(weights: list[torch.Tensor]) -> bool:
    """Under Lightning, no weight has a gradient yet when the update begins."""
    return len({(weight.requires_grad, weight.grad is None) for weight in weights}) > 1


def _can_be_fused(weight: torch.Tensor) -> bool:
    is_plain = type(weight) in (torch.nn.Parameter, torch.Tensor) and weight.is_floating_point()
    has_a_dense_gradient = weight.grad is None or not weight.grad.is_sparse
    return is_plain and has_a_dense_gradient and weight.device.type in ("cpu", "cuda")
