"""The FLOPs of a forward pass that leaves no graph, as a frozen backbone's or a teacher's.

torch's legacy profiler lists the operators of one thread, with their shapes. A dispatch mode would change
which kernels run, and the usual profiler would attach CUDA's tracing library, which slows every later step.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch.nn.modules.conv import _ConvNd

from gputui.probe.observers.flops import formulas
from gputui.probe.observers.flops.formulas import Flops, Shape, Uncountable
from gputui.torch_tools.profiler_lock import TorchProfiler

_autograd = torch._C._autograd
_FIRST_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "_addmm_activation": 1, "baddbmm": 1}
_FUSED_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention")
_HAS_NO_FORMULA = re.compile(
    r"rnn|_(int|scaled|grouped|sparse|weight_\w+)_\w*mm|_trilinear|_attention_forward"
)
_LIGHT_NAMESPACES = ("c10d", "_c10d_functional", "profiler", "prim", "prims", "torchvision", "fsdp", "FSDP")


class OperatorLog:
    """It must be stopped by the thread that has started it."""

    def __init__(self) -> None:
        self.is_on = False
        self._convolutions: list[Flops] = []

    def start(self) -> bool:
        """Says whether it could. A thread has only one profiler at a time."""
        if TorchProfiler.held_by_script or _autograd._profiler_enabled():
            return False
        config = ProfilerConfig(ProfilerState.CPU, True, False, False, False, False, _ExperimentalConfig())
        _autograd._enable_profiler_legacy(config)
        self.is_on, self._convolutions = True, []
        return True

    def convolved(self, layer: _ConvNd, images: Shape) -> None:
        """Notes a call of a convolution. The profiler shows neither its stride nor its result."""
        self._convolutions.append(_convolution(layer, images))

    def cancel(self) -> list[list[Any]]:
        """Stops, and returns each thread's events."""
        was_on, self.is_on = self.is_on, False
        return _autograd._disable_profiler_legacy() if was_on else []

    def stop(self) -> Flops:
        flops, convolutions = Flops(), 0
        for events in self.cancel():
            for name, shapes in _outermost_products(events):
                if name == "convolution":
                    convolutions += 1
                else:
                    flops = flops.plus(_product(name, shapes))
        if convolutions != len(self._convolutions):
            raise Uncountable("a convolution outside the graph that no layer has made")
        for one in self._convolutions:
            flops = flops.plus(one)
        return flops


def _outermost_products(events: list[Any]) -> Iterator[tuple[str, list[Shape]]]:
    """One product may be made of others, which must not count again."""
    inside = None
    for event in events:
        if inside is not None:
            if event.kind() == "pop" and event.handle() == inside:
                inside = None
        elif event.kind() == "push":
            namespace, _, name = event.name().partition("::")
            if namespace != "aten":
                if name.isidentifier() and namespace not in _LIGHT_NAMESPACES:
                    raise Uncountable(event.name())
            elif name in _FIRST_FACTOR or name == "convolution" or _FUSED_ATTENTION.match(name):
                inside = event.handle()
                yield name, event.shapes()
            elif _HAS_NO_FORMULA.search(name):
                raise Uncountable(event.name())


def _product(name: str, shapes: list[Shape]) -> Flops:
    operands = shapes[_FIRST_FACTOR.get(name, 0) :]
    left, right = operands[:2]
    if not (left and right):
        raise Uncountable("a product of nested tensors")
    if name in _FIRST_FACTOR:
        return formulas.product((*left[:-1], right[-1]), left[-1], batched=len(left) == 3)
    return formulas.attention(left, right[-2], operands[2][-1])


def _convolution(layer: _ConvNd, images: Shape) -> Flops:
    kernel = layer.kernel_size
    weight = (0, (layer.out_channels if layer.transposed else layer.in_channels) // layer.groups, *kernel)
    if layer.transposed:
        return formulas.convolution(images, weight)
    sizes = list(images[-len(kernel) :])
    if layer.padding != "same":
        padding = [0] * len(kernel) if isinstance(layer.padding, str) else layer.padding
        for axis, size in enumerate(sizes):
            reach = layer.dilation[axis] * (kernel[axis] - 1) + 1
            sizes[axis] = (size + 2 * padding[axis] - reach) // layer.stride[axis] + 1
    rows = math.prod(images[: -len(kernel) - 1])
    return formulas.convolution((rows, layer.out_channels, *sizes), weight)
