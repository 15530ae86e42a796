"""Runs the linear layers that share an input on streams of their own, as the query, key and value do.

On one token, a single product is too short to keep the card's memory busy. Only for a pass with no gradients.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

_STREAMS = 3


class SideBySide:
    """The first pass shows which layers get the same tensor. Later ones start them all with the first."""

    def __init__(self, model: nn.Module) -> None:
        layers = (module for module in model.modules() if type(module) is nn.Linear)
        self._layers = [layer for layer in layers if layer.weight.is_cuda and "forward" not in vars(layer)]
        self._streams = [torch.cuda.Stream() for _ in range(_STREAMS if self._layers else 0)]
        self._followers: dict[nn.Linear, list[nn.Linear]] = {}
        self._has_seen_a_pass = False
        self._first_readers: dict[int, tuple[Tensor, nn.Linear]] = {}
        self._started: dict[nn.Linear, tuple[Tensor, Tensor, torch.cuda.Event]] = {}
        """Each layer's input, its output, and the event after which that is there."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For one pass."""
        for layer in self._layers:
            vars(layer)["forward"] = partial(self._forward, layer)
        try:
            yield
        finally:
            for layer in self._layers:
                del vars(layer)["forward"]
            for _, _, is_done in self._started.values():
                is_done.wait()
            self._started.clear()
            self._first_readers.clear()
            self._has_seen_a_pass = True

    def _forward(self, layer: nn.Linear, x: Tensor) -> Tensor:
        if layer in self._started:
            given, output, is_done = self._started.pop(layer)
            is_done.wait()
            if given is x:
                return output
        elif self._has_seen_a_pass:
            for follower, stream in zip(self._followers.get(layer, ()), self._streams, strict=False):
                self._start(follower, x, stream)
        elif (first := self._first_readers.setdefault(id(x), (x, layer))[1]) is not layer:
            self._followers.setdefault(first, []).append(layer)
        return functional.linear(x, layer.weight, layer.bias)

    def _start(self, layer: nn.Linear, x: Tensor, stream: torch.cuda.Stream) -> None:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._started[layer] = x, functional.linear(x, layer.weight, layer.bias), stream.record_event()
