"""no_checkpointing: a model's blocks are run once, and not again in the backward pass, if that fits.

What a batch needs is measured before it is risked, by a forward pass that counts the activations and keeps
none. A batch that no measured one covers is measured first, and one that does not fit is checkpointed.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from gputui.protocol.speedups import SpeedUp
from gputui.speedups import STATIC_GRAPH
from gputui.speedups.check.values import Flat
from gputui.speedups.models.change import ModelChange, Subject, TrainingCall
from gputui.torch_private import speedups as private
from gputui.torch_tools.patching import AnyFunction

_HEADROOM = 1.3
"""For fragmentation, and for work that depends on the data."""
_MOST_MEASUREMENTS = 48
_SMALLER = 0.8
"""Where the nearest measured batch does not fit, one that is at most this share of it is measured itself."""

Sizes = tuple[int, ...]


class NoCheckpointing(ModelChange):
    speedup = SpeedUp.NO_CHECKPOINTING

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._measured: list[tuple[Sizes, int, int]] = []
        """The axes of a batch's tensors, its size, and the bytes of its activations."""

    def why_not(self, inputs: Flat) -> str | None:
        if self.subject.footprint.runs_compiled_code:
            return "the script compiles its model"
        if not self.subject.footprint.checkpoints:
            return "it does no activation checkpointing"
        return STATIC_GRAPH if self.subject.board.has_a_static_graph else None

    def takes(self, call: TrainingCall) -> bool:
        if call.inputs.opaque:
            self.subject.board.decline(self.speedup, "the size of its batches cannot be told")
            return False
        axes = tuple(size for tensor in call.inputs.tensors for size in tensor.shape)
        size = call.inputs.size
        plain_bytes = self.subject.vram.plain_call_bytes(size)
        covering = [
            (size_bytes, other_size)
            for other, other_size, size_bytes in self._measured
            if len(other) == len(axes) and all(map(int.__le__, axes, other))
        ]
        if (covering and self._fits(min(covering)[0], plain_bytes)) or call.is_replayed():
            return True
        if (not covering or size <= _SMALLER * min(covering)[1]) and len(self._measured) < _MOST_MEASUREMENTS:
            self._measured.append((axes, size, self._measure(call)))
            if self._fits(self._measured[-1][2], plain_bytes):
                return True
        self.subject.board.decline(self.speedup, "its batches do not fit without checkpointing")
        return False

    def wrapped(self, call: AnyFunction) -> AnyFunction:
        def without_checkpoints(*args: Any, **kwargs: Any) -> Any:
            with _Skipping():
                return call(*args, **kwargs)

        return without_checkpoints

    def _fits(self, activation_bytes: int, plain_bytes: float) -> bool:
        return _HEADROOM * activation_bytes + plain_bytes <= self.subject.vram.spare_bytes()

    def _measure(self, call: TrainingCall) -> int:
        rehearsal, plain = call.rehearse()
        counted = weakref.WeakSet(tensor.untyped_storage() for tensor in rehearsal.watch.tensors)
        total_bytes = 0

        def count(tensor: Tensor) -> None:
            nonlocal total_bytes
            if (storage := tensor.untyped_storage()) not in counted:
                counted.add(storage)
                total_bytes += storage.nbytes()

        def counting(tensors: list[Tensor]) -> Flat:
            with _Skipping(), torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing):
                return plain(tensors)

        rehearsal.run(counting, ())
        return total_bytes


class _Skipping:
    """Scripts import `checkpoint` by name, so it replaces the two functions that this calls."""

    def __enter__(self) -> None:
        thread = get_ident()
        stages = self._stages = getattr(checkpoint, private.CHECKPOINT_STAGES)
        reentrant: AnyFunction = checkpoint.CheckpointFunction.apply
        self._own_apply = vars(checkpoint.CheckpointFunction).get("apply")

        def no_stages(*args: Any, **kwargs: Any) -> Iterator[None]:
            return (nothing for nothing in [None]) if get_ident() == thread else stages(*args, **kwargs)

        def apply(block: AnyFunction, keeps_the_generator: bool, *args: Any) -> Any:
            # With no input that needs a gradient, this kind gives the block's weights none.
            if get_ident() == thread and any(
                torch.is_tensor(value) and value.requires_grad for value in args
            ):
                return block(*args)
            return reentrant(block, keeps_the_generator, *args)

        setattr(checkpoint, private.CHECKPOINT_STAGES, no_stages)
        checkpoint.CheckpointFunction.apply = apply  # type: ignore[method-assign]

    def __exit__(self, *error: object) -> None:
        setattr(checkpoint, private.CHECKPOINT_STAGES, self._stages)
        del checkpoint.CheckpointFunction.apply
        if self._own_apply is not None:
            checkpoint.CheckpointFunction.apply = self._own_apply  # type: ignore[method-assign]
