"""Gives a padded batch the very dropout masks that it would have had at its own length.

A mask depends on its tensor's shape. So each is drawn before the replay, at the real shape and in the real
order, and the graph only applies it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gputui.speedups.replay.feeding import empty
from gputui.torch_tools.patching import AnyFunction, wrap

Axes = tuple[int, ...]
"""Those of a tensor that grow with the batch's length."""


class Dropout(NamedTuple):
    """One call of it in a forward pass."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    probability: float


def grown(shape: Sequence[int], axes: Axes, positions: int) -> tuple[int, ...]:
    return tuple(size + positions if axis in axes else size for axis, size in enumerate(shape))


@contextmanager
def listing_dropouts() -> Iterator[list[Dropout]]:
    found: list[Dropout] = []

    def note(values: Tensor, probability: float) -> None:
        found.append(Dropout(tuple(values.shape), values.dtype, probability))

    with _intercepted(note):
        yield found


def as_if_in(dtype: torch.dtype, values: Tensor, probability: float) -> Tensor:
    """Dropout with the mask that the values would get in another type, without casting them."""
    if DropoutMasks.are_applied or values.dtype is dtype:
        return functional.dropout(values, probability)
    return _masked(
        values, torch.native_dropout(torch.empty_like(values, dtype=dtype), probability, True)[1], probability
    )


class _Masked(torch.autograd.Function):
    """One kernel each way, which rounds as dropout's own does."""

    @staticmethod
    def forward(context: Any, values: Tensor, mask: Tensor, probability: float) -> Any:
        context.save_for_backward(mask)
        context.scale = 1 / (1 - probability)
        return torch.ops.aten.native_dropout_backward(values, mask, context.scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return (
            torch.ops.aten.native_dropout_backward(gradient, *context.saved_tensors, context.scale),
            None,
            None,
        )


_masked: Callable[[Tensor, Tensor, float], Tensor] = _Masked.apply


class DropoutMasks:
    """Masks of one shape are stacked, so that one kernel copies them all into the graph."""

    are_applied = False

    def __init__(self, dropouts: list[Dropout], axes: list[Axes], device: torch.device) -> None:
        """The shapes are those at the padded length."""
        self._dropouts, self._device = dropouts, device
        self._stacks: defaultdict[tuple[tuple[int, ...], Axes], list[int]] = defaultdict(list)
        """The places of the dropouts in each."""
        for place, dropout in enumerate(dropouts):
            self._stacks[dropout.shape, axes[place]].append(place)

    def __len__(self) -> int:
        return len(self._stacks)

    def allocate(self, like: Tensor) -> list[Tensor]:
        return [empty((len(places), *shape), like, torch.bool) for (shape, _), places in self._stacks.items()]

    def draw(self, stacks: Sequence[Tensor], excess: int) -> None:
        blanks: dict[int, Tensor] = {}
        for (shape, axes), places in self._stacks.items():
            real_shape = grown(shape, axes, -excess)
            dtypes = {self._dropouts[place].dtype for place in places}
            by_type = {dtype: torch.empty(real_shape, dtype=dtype, device=self._device) for dtype in dtypes}
            blanks.update({place: by_type[self._dropouts[place].dtype] for place in places})
        masks = [
            torch.native_dropout(blanks[place], dropout.probability, True)[1]
            for place, dropout in enumerate(self._dropouts)
        ]
        for stack, ((_, axes), places) in zip(stacks, self._stacks.items()):
            drawn = [masks[place] for place in places]
            if not (excess and axes):
                torch.stack(drawn, out=stack)
                continue
            for axis in axes:
                stack.narrow(axis + 1, stack.shape[axis + 1] - excess, excess).fill_(True)
            stack[(slice(None), *map(slice, drawn[0].shape))].copy_(torch.stack(drawn))

    @contextmanager
    def applied(self, stacks: Sequence[Tensor]) -> Iterator[None]:
        by_place = {
            place: stack[row]
            for stack, places in zip(stacks, self._stacks.values())
            for row, place in enumerate(places)
        }
        masks = (by_place[place] for place in range(len(by_place)))

        DropoutMasks.are_applied = True
        try:
            with _intercepted(lambda values, probability: _masked(values, next(masks), probability)):
                yield
        finally:
            DropoutMasks.are_applied = False


@contextmanager
def _intercepted(instead: Callable[[Tensor, float], Tensor | None]) -> Iterator[None]:
    """`instead` may return None, to have the dropout done as usual."""
    thread = get_ident()

    def make(original: AnyFunction) -> AnyFunction:
        def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
            is_usual = training and 0 < p < 1 and not inplace and get_ident() == thread
            result = instead(input, p) if is_usual else None
            return original(input, p, training, inplace) if result is None else result

        return dropout

    unwrap = wrap(functional, "dropout", make)
    try:
        yield
    finally:
        unwrap()
