"""The FLOPs of a forward pass that leaves no autograd graph, as a frozen backbone's or a teacher's.

torch's legacy profiler lists the operators of one thread, with their shapes. A dispatch mode would change
which kernels run, and the usual profiler would attach CUDA's tracing library, which slows every later step.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from threading import get_ident

from gputui.probe.observers.flops import formulas
from gputui.probe.observers.flops.formulas import Flops, Shape, Uncountable
from gputui.torch_private import flops as private
from gputui.torch_tools.profiler_lock import TorchProfiler

_FIRST_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, private.FUSED_LINEAR: 1, "baddbmm": 1}
_FUSED_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention")
_HAS_NO_FORMULA = re.compile(
    r"rnn|_(int|scaled|grouped|sparse|weight_\w+)_\w*mm|_trilinear|_attention_forward"
)


class ForwardProfile:
    """The operators of one call."""

    def __init__(self) -> None:
        self.convolutions: list[private.Convolution] = []
        """The layers that were called, since the profiler shows neither a stride nor a result."""
        self._events: list[private.ProfilerEvent] = []
        self._thread = get_ident()
        private.start_profiler()

    @staticmethod
    def can_start() -> bool:
        """A thread has only one profiler at a time."""
        return not (TorchProfiler.held_by_script or private.is_profiler_on())

    def stop(self) -> bool:
        """Says whether it could, as only the thread that has started it can."""
        if get_ident() != self._thread:
            return False
        self._events = [event for thread in private.stop_profiler() for event in thread]
        return True

    def flops(self) -> Flops:
        total = Flops()
        convolved = []
        for name, shapes in self._outermost_products():
            if name == "convolution":
                convolved.append(shapes)
            else:
                total = total.plus(_product(name, shapes))
        if len(convolved) != len(self.convolutions):
            raise Uncountable("a convolution outside the graph that no layer has made")
        for layer, (images, weight, *_) in zip(self.convolutions, convolved):
            total = total.plus(_convolution(layer, images, weight))
        return total

    def _outermost_products(self) -> Iterator[tuple[str, list[Shape]]]:
        """One product may be made of others, which must not count again."""
        inside = None
        for event in self._events:
            if inside is not None:
                if event.kind() == "pop" and event.handle() == inside:
                    inside = None
            elif event.kind() == "push":
                namespace, _, name = event.name().partition("::")
                if namespace != "aten":
                    if name.isidentifier() and namespace not in private.NAMESPACES_WITHOUT_PRODUCTS:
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


def _convolution(layer: private.Convolution, images: Shape, weight: Shape) -> Flops:
    """`images` are what the operator was given, so a layer that pads them by itself has done that."""
    if layer.transposed:
        return formulas.convolution(images, weight)
    positions = []
    for axis, (size, kernel) in enumerate(zip(images[2:], weight[2:])):
        reach = layer.dilation[axis] * (kernel - 1)
        if layer.padding_mode != "zeros" or layer.padding == "valid":
            padding = 0
        else:
            padding = reach // 2 if isinstance(layer.padding, str) else layer.padding[axis]
        positions.append((size + 2 * padding - reach - 1) // layer.stride[axis] + 1)
    return formulas.convolution((images[0], weight[0], math.prod(positions)), weight)
