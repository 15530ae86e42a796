"""attention: torch's kernels for it are timed at the script's own shapes, and the fastest is tried first.

cuDNN's plans anew for each length, which takes far longer than a step. So it comes last where lengths vary.
"""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gputui.protocol.speedups import SpeedUp
from gputui.speedups import NO_GPU
from gputui.speedups.check.footprint import ATTENTION
from gputui.speedups.check.rehearsal import backward, stand_in_for
from gputui.speedups.check.values import Flat, flatten
from gputui.speedups.models.change import ModelChange, Subject, TrainingCall
from gputui.torch_private import speedups as private
from gputui.torch_tools.own_work import own_work
from gputui.torch_tools.patching import AnyFunction, wrap

_BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
_SHAPES_THAT_VARY = 3
_MOST_SHAPES_TIMED, _REPEATS = 3, 8
_CLEARLY_FASTER = 0.85
_DROPOUT_PLACE = 4


class _AttentionCall(NamedTuple):
    inputs: Flat
    autocast: tuple[torch.dtype, bool]


class Attention(ModelChange):
    speedup = SpeedUp.ATTENTION
    torchs_order: list[int] | None = None

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._order: list[int] | None = None
        self._shapes: set[Hashable] = set()
        self._calls = 0
        self._was_chosen_for_varying: bool | None = None
        self._is_on = False

    def why_not(self, inputs: Flat) -> str | None:
        footprint = self.subject.footprint
        if footprint.runs_compiled_code:
            return "the script compiles its model"
        if not footprint.attends:
            return "it does not call torch's scaled_dot_product_attention"
        return None if self.subject.device.type == "cuda" else NO_GPU

    def takes(self, call: TrainingCall) -> bool:
        self._calls += 1
        if len(self._shapes) < _SHAPES_THAT_VARY:
            self._shapes.add(tuple(tensor.shape[1:] for tensor in call.inputs.tensors))
        varies = len(self._shapes) >= _SHAPES_THAT_VARY
        if self._calls >= _SHAPES_THAT_VARY and varies != self._was_chosen_for_varying:
            self._was_chosen_for_varying = varies
            self._order = self._choose(call, varies)
        return self._order is not None

    def switch(self, is_on: bool) -> None:
        order = self._order if is_on else Attention.torchs_order
        if order and (is_on or self._is_on):
            private.set_attention_order(order)
        self._is_on = is_on

    def in_a_graph(self) -> AbstractContextManager[object] | None:
        """A graph has one length, so cuDNN plans only once for it."""
        return _in_order(Attention.torchs_order or []) if self._was_chosen_for_varying else None

    def _choose(self, call: TrainingCall, varies: bool) -> list[int] | None:
        """None if torch's own choice is as good."""
        calls, counts = _attention_calls(call)
        usual = Attention.torchs_order = Attention.torchs_order or private.attention_order()
        if any(map(_has_dropout, calls.values())):
            self.subject.board.decline(self.speedup, "each kernel draws its dropout differently")
            return None
        cudnn = SDPBackend.CUDNN_ATTENTION.value
        seconds = {}
        for backend in _BACKENDS:
            if backend.value != cudnn or not varies:
                times = {key: _seconds(each, backend) for key, each in calls.items()}
                if times and None not in times.values():
                    seconds[backend.value] = sum(counts[key] * (taken or 0) for key, taken in times.items())
        first = next(
            (backend for backend in usual if backend in seconds or (varies and backend == cudnn)), None
        )
        best = min(seconds, key=seconds.__getitem__, default=None)
        if best is None or (first in seconds and seconds[best] > _CLEARLY_FASTER * seconds[first]):
            self.subject.board.decline(self.speedup, "torch's own choice is as fast")
            return None
        others = [backend for backend in usual if backend != best]
        if varies:  # Any other fused kernel is better for a call that the best cannot take.
            others.sort(
                key=lambda backend: backend == cudnn or backend not in [each.value for each in _BACKENDS]
            )
        return [best, *others]


@contextmanager
def _in_order(order: list[int]) -> Iterator[None]:
    before = private.attention_order()
    private.set_attention_order(order)
    try:
        yield
    finally:
        private.set_attention_order(before)


def _attention_calls(call: TrainingCall) -> tuple[dict[Hashable, _AttentionCall], Counter[Hashable]]:
    """One of each shape in a forward pass, and how many there are of each."""
    rehearsal, plain = call.rehearse()
    calls: dict[Hashable, _AttentionCall] = {}
    counts: Counter[Hashable] = Counter()

    def noting(original: AnyFunction) -> AnyFunction:
        def attend(*args: Any, **kwargs: Any) -> Any:
            inputs = flatten((args, kwargs))
            key = inputs.layout, *(tensor.shape for tensor in inputs.tensors)
            counts[key] += 1
            if len(calls) < _MOST_SHAPES_TIMED and own_work.is_under_way():
                autocast = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
                calls[key] = _AttentionCall(
                    Flat(inputs.layout, list(map(stand_in_for, inputs.tensors))), autocast
                )
            return original(*args, **kwargs)

        return attend

    unwrap = wrap(functional, ATTENTION, noting)
    try:
        rehearsal.run(plain, ())
    finally:
        unwrap()
    return calls, counts


def _has_dropout(call: _AttentionCall) -> bool:
    args, kwargs = call.inputs.rebuilt(call.inputs.tensors)
    return bool(args[_DROPOUT_PLACE] if len(args) > _DROPOUT_PLACE else kwargs.get("dropout_p"))


def _seconds(call: _AttentionCall, backend: SDPBackend) -> float | None:
    """For a forward and a backward pass. None if the kernel cannot take the call."""
    args, kwargs = call.inputs.rebuilt(call.inputs.tensors)
    device = call.inputs.tensors[0].device

    def run() -> None:
        with torch.autocast("cuda", *call.autocast, cache_enabled=False):
            output: Tensor = functional.scaled_dot_product_attention(*args, **kwargs)
        backward([output], [output.detach()])

    with sdpa_kernel([backend]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            run()
        except RuntimeError:
            return None
        torch.cuda.synchronize(device)
        began = time.perf_counter()
        for _ in range(_REPEATS):
            run()
        torch.cuda.synchronize(device)
    return time.perf_counter() - began
