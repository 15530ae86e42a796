"""Averaging a captured step's gradients over the ranks, between its two graphs.

No collective is captured, so this works on any backend. The graph gathers the gradients in buckets as they
come, and records an event for each. So, as under DDP, a bucket is exchanged while the backward pass goes on.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gputui.capture.graphs import GraphPool, external_event
from gputui.torch_private.speedups import copy_all

_BUCKET_BYTES = 25_000_000


class _Bucket(NamedTuple):
    gradients: Tensor
    is_ready: torch.cuda.Event | None


class GradientExchange:
    def __init__(self, weights: Sequence[Tensor], pool: GraphPool) -> None:
        self.order: list[int] = []
        """The indices of the weights, as their gradients came. All ranks must have the same."""
        self._weights, self._pool = weights, pool
        self._waiting: list[Tensor] = []
        self._buckets: list[_Bucket] = []
        self._stream = torch.cuda.Stream(pool.device)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """For the backward pass that is captured. After it, each gradient lies in its bucket."""
        with ExitStack() as hooks:
            for index, weight in enumerate(self._weights):
                if weight.requires_grad:
                    hook = weight.register_post_accumulate_grad_hook(lambda _, index=index: self._add(index))
                    hooks.callback(hook.remove)
            yield
        self._close_the_bucket()
        if len(set(self.order)) < len(self.order):
            raise RuntimeError("a weight gets its gradient in several parts")

    def run(self) -> None:
        """Call it once the graph has been launched. What is launched next waits for the averages."""
        current, exchanges = torch.cuda.current_stream(), []
        with torch.cuda.stream(self._stream):
            for bucket in self._buckets:
                if bucket.is_ready:
                    self._stream.wait_event(bucket.is_ready)
                else:
                    self._stream.wait_stream(current)
                exchanges.append(dist.all_reduce(bucket.gradients, async_op=True))
        for exchange in exchanges:
            exchange.wait()

    def _add(self, index: int) -> None:
        weight = self._weights[index]
        self.order.append(index)
        if self._waiting and weight.dtype != self._waiting[0].dtype:
            self._close_the_bucket()
        self._waiting.append(weight)
        if sum(waiting.nbytes for waiting in self._waiting) >= _BUCKET_BYTES:
            self._close_the_bucket()

    def _close_the_bucket(self) -> None:
        weights, self._waiting = self._waiting, []
        if not weights:
            return
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if any(gradient.is_sparse for gradient in gradients):
            raise RuntimeError("it has sparse gradients")
        sizes = [gradient.numel() for gradient in gradients]
        flat = gradients[0].new_empty(sum(sizes))
        places = [
            part.as_strided(gradient.shape, gradient.stride())
            for part, gradient in zip(flat.split(sizes), gradients, strict=True)
        ]
        copy_all(places, gradients)
        flat /= dist.get_world_size()
        for weight, place in zip(weights, places, strict=True):
            weight.grad = place
        self._buckets.append(_Bucket(self._pool.lend(flat), external_event()))
