"""Pads batches of tokens on the right to a few lengths, so that a few graphs serve them all.

Nothing is assumed of the model. Padding is used only after two proofs on a real batch: a great deal of it
gives the plain outputs and gradients, and other tokens in it give the same outputs to the last bit.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gputui.speedups.check import tolerance
from gputui.speedups.check.comparison import Results
from gputui.speedups.check.rehearsal import Inconclusive, Pass, Rehearsal, Used
from gputui.speedups.check.values import Flat, Unsupported
from gputui.speedups.replay.dropout import Axes, Dropout, DropoutMasks, grown, listing_dropouts
from gputui.speedups.replay.feeding import Feeder, empty

_LENGTHS_IN_AN_OCTAVE = 4
_SHORTEST_STEP = 32
_IGNORED_LABEL = -100


def first_tokens(tensors: Sequence[Tensor]) -> int | None:
    """The place of the first tensor that may be a batch of token ids."""
    places = (
        place
        for place, tensor in enumerate(tensors)
        if tensor.dim() == 2 and tensor.dtype in (torch.long, torch.int)
    )
    return next(places, None)


class Padding:
    """For one kind of call. It raises Unsupported unless the proofs hold."""

    def __init__(
        self, module: Module, rehearsal: Rehearsal, plain: Pass, used: Used | None, longest: int
    ) -> None:
        inputs = rehearsal.inputs
        self.layout = inputs.layout
        names = _names_of(module, inputs)
        self.ids = next(
            (place for place in names if names[place] == "input_ids"), first_tokens(inputs.tensors) or 0
        )
        self.longest = max(longest, _setting(module, "max_position_embeddings") // 2)
        """A position past the model's table would end the process, so it never pads beyond this. A model may
        put tokens of its own in front, and so only half of its table counts."""
        self.fillers = _fillers(module, inputs, names, self.ids)
        """By place, for each tensor that is padded."""
        self.output_axes: list[Axes] = []
        self.dropout_axes: list[Axes] = []
        self._prove(rehearsal, plain, used)

    def padded_length(self, tensors: Sequence[Tensor]) -> int | None:
        """None for a call that is unlike the one that the proofs were for."""
        shape = tensors[self.ids].shape
        if len(shape) != 2 or any(tensors[place].shape != shape for place in self.fillers):
            return None
        length = shape[1]
        self.longest = max(self.longest, length)
        step = max((1 << length.bit_length()) // (2 * _LENGTHS_IN_AN_OCTAVE), _SHORTEST_STEP)
        return min(length + -length % step, self.longest)

    def _prove(self, rehearsal: Rehearsal, plain: Pass, used: Used | None) -> None:
        ids = rehearsal.inputs.tensors[self.ids]
        others = [
            tensor for place, tensor in enumerate(rehearsal.inputs.tensors) if place not in self.fillers
        ]
        if any(tensor.dim() > 1 and ids.shape[1] in tensor.shape[1:] for tensor in others):
            raise Unsupported("not all of its inputs are tokens")
        length = min(ids.shape[1] * 3 // 2 + 1, self.longest)
        excess = length - ids.shape[1]
        if excess < ids.shape[1] // 8 + 1:
            raise Inconclusive
        reference, dropouts = reference_and_dropouts(rehearsal, plain, used)
        shapes: list[torch.Size] = []

        def note_the_shapes(tensors: list[Tensor]) -> Flat:
            feeder = PaddingFeeder(self, rehearsal, length, [])
            inputs = feeder.allocate(tensors)
            feeder.fill(inputs, tensors)
            outputs = plain(inputs)
            shapes.extend(output.shape for output in outputs.tensors)
            return outputs

        with ExitStack() as stack:
            padded_dropouts = stack.enter_context(listing_dropouts()) if dropouts else []
            rehearsal.run(note_the_shapes, ())
        self.output_axes = _growing_axes([output.shape for output in reference.outputs], shapes, excess)
        self.dropout_axes = _growing_axes(
            [each.shape for each in dropouts], [each.shape for each in padded_dropouts], excess
        )
        feeder = PaddingFeeder(self, rehearsal, length, dropouts)
        padded = rehearsal.run(feeder.as_pass(plain), used)
        if reason := tolerance.disagreement(rehearsal, padded, reference, plain, used):
            raise Unsupported(reason)
        tokens = [token for token in (int(ids.max()), int(ids.min())) if token != self.fillers[self.ids]]
        if not tokens:
            raise Inconclusive
        feeder.fillers = {**self.fillers, self.ids: tokens[0]}
        if not all(map(torch.equal, rehearsal.run(feeder.as_pass(plain), ()).outputs, padded.outputs)):
            raise Unsupported("its outputs depend on the tokens that it is padded with")


def reference_and_dropouts(
    rehearsal: Rehearsal, plain: Pass, used: Used | None
) -> tuple[Results, list[Dropout]]:
    dropouts: list[Dropout] = []

    def listing(tensors: list[Tensor]) -> Flat:
        with listing_dropouts() as found:
            outputs = plain(tensors)
        dropouts[:] = found
        return outputs

    # Compiled code has its own dropout, and would be compiled again.
    return rehearsal.reference(plain if rehearsal.footprint.runs_compiled_code else listing, used), dropouts


class PaddingFeeder(Feeder):
    """For all calls of one padded length. The graph's inputs are the call's, and then the dropout masks."""

    def __init__(self, padding: Padding, rehearsal: Rehearsal, length: int, dropouts: list[Dropout]) -> None:
        """`dropouts` are those of the rehearsal's own batch."""
        super().__init__(rehearsal.device)
        self.fillers = padding.fillers
        self._padding, self._length, self._count = padding, length, len(rehearsal.inputs.tensors)
        excess, axes = self.excess(rehearsal.inputs.tensors), padding.dropout_axes
        padded = [each._replace(shape=grown(each.shape, own, excess)) for each, own in zip(dropouts, axes)]
        self._masks = DropoutMasks(padded, axes, self.device)

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = super().allocate(tensors)
        for place in self.fillers:
            inputs[place] = empty((len(tensors[place]), self._length), tensors[place], tensors[place].dtype)
        return inputs + self._masks.allocate(tensors[self._padding.ids])

    def fill(self, inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        for place, (own, given) in enumerate(zip(inputs, tensors)):
            if place in self.fillers:
                own.fill_(self.fillers[place])[:, : given.shape[1]].copy_(given)
            else:
                own.copy_(given)
        self._masks.draw(inputs[self._count :], self.excess(tensors))

    def run(self, forward: Pass, inputs: list[Tensor]) -> Flat:
        with self._masks.applied(inputs[self._count :]) if self._masks else nullcontext():
            return forward(inputs[: self._count])

    def excess(self, tensors: Sequence[Tensor]) -> int:
        return self._length - tensors[self._padding.ids].shape[1]

    def trimmed(self, place: int, output: Tensor, excess: int) -> Tensor:
        for axis in self._padding.output_axes[place]:
            output = output.narrow(axis, 0, output.shape[axis] - excess)
        return output


def _growing_axes(
    shapes: Sequence[Sequence[int]], padded: Sequence[Sequence[int]], excess: int
) -> list[Axes]:
    axes = [
        tuple(axis for axis, (size, longer) in enumerate(zip(shape, other)) if size != longer)
        for shape, other in zip(shapes, padded)
    ]
    if [grown(shape, own, excess) for shape, own in zip(shapes, axes)] != list(map(tuple, padded)):
        raise Unsupported("the padding cannot be cut off its results")
    return axes


def _fillers(module: Module, inputs: Flat, names: dict[int, str], ids: int) -> dict[int, int]:
    """Only values that are safe to look up, as a bad index would end the process."""
    fillers = {}
    for place, tensor in enumerate(inputs.tensors):
        name = names.get(place, "")
        if tensor.shape != inputs.tensors[ids].shape or (tensor.is_floating_point() and "mask" not in name):
            continue
        if "mask" in name:
            fillers[place] = int("pad" in name)  # torch's own masks mark the padding, and others the tokens.
        elif (
            name == "labels"
            and place != ids
            and type(module).__module__.startswith(("transformers.", "peft."))
        ):
            fillers[place] = _IGNORED_LABEL
        elif place == ids and 0 < _setting(module, "pad_token_id") < _setting(module, "vocab_size"):
            fillers[place] = _setting(module, "pad_token_id")
        else:
            fillers[place] = min(int(tensor.min()), 0)  # The script's own mark for a target to ignore.
    return fillers


class _Place(int):
    """Stands in for a tensor among the arguments."""


def _names_of(module: Module, inputs: Flat) -> dict[int, str]:
    """By each tensor's place."""
    places: list[Any] = [_Place(place) for place in range(len(inputs.tensors))]
    arguments, options = inputs.rebuilt(places)
    named = list(options.items())
    with suppress(TypeError, ValueError):
        named += zip(inspect.signature(module.forward).parameters, arguments)
    named += [
        item
        for value in (*arguments, *options.values())
        if isinstance(value, Mapping)
        for item in value.items()
    ]
    return {value: str(name) for name, value in named if isinstance(value, _Place)}


def _setting(module: Module, name: str) -> int:
    """One of a transformers model's, or 0."""
    config: Any = getattr(module, "config", None)
    is_theirs = any(kind.__module__.startswith("transformers.") for kind in type(config).__mro__)
    value = getattr(config, name, None) if is_theirs else None
    return value if isinstance(value, int) else 0
