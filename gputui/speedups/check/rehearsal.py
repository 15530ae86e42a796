"""Runs extra passes of a module on a real batch, each from the same weights and random state.

They leave no trace. The weights have stand-ins that share their memory, so no `.grad` is written, and no hook
of DDP's or the script's fires. Buffers, attributes and generators are put back after each pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from gputui.speedups.check import comparison
from gputui.speedups.check.comparison import Results
from gputui.speedups.check.footprint import MOST_SAVED_BYTES, Footprint
from gputui.speedups.check.random_state import RandomState, device_generator
from gputui.speedups.check.state_watch import StateWatch
from gputui.speedups.check.values import Flat, Unsupported, flatten, flatten_arguments
from gputui.speedups.vram import allocated_bytes
from gputui.torch_private import speedups as private
from gputui.torch_private.core import version_of
from gputui.torch_tools.graph import Graph
from gputui.torch_tools.own_work import own_work
from gputui.torch_tools.patching import AnyFunction

Pass = Callable[[list[Tensor]], Flat]
"""A forward pass. It is given the tensors among a call's arguments."""
Used = tuple[bool, ...]
"""For each output, whether a backward pass gives it a gradient."""

_MOST_NUDGED_VALUES = 1_000_000
"""For a frozen weight."""
_FP16_LOSS_SCALE = 256.0


class Inconclusive(Exception):
    """The plain results of this batch are not finite, so another has to be waited for."""


class Nudge(NamedTuple):
    """Moves each value at random by up to this share of it."""

    share: float = 0
    seed: int = 0

    def of(self, tensor: Tensor) -> Tensor:
        values = tensor.detach()
        if not (self.share and values.is_floating_point()):
            return values
        generator = torch.Generator(values.device).manual_seed(self.seed)
        shares = torch.empty_like(values, dtype=torch.float32).uniform_(
            -self.share, self.share, generator=generator
        )
        return (values + values * shares).to(values.dtype)


_NO_NUDGE = Nudge()


def as_pass(function: AnyFunction, inputs: Flat, *, must_keep_its_inputs: bool = False) -> Pass:
    """`inputs` are the arguments and the options of a call."""
    layout = Flat(inputs.layout, [])

    def run(tensors: list[Tensor]) -> Flat:
        arguments, options = layout.rebuilt(tensors)
        result = flatten(function(*arguments, **options))
        after = flatten_arguments(arguments, options)
        if must_keep_its_inputs and (
            after.layout != layout.layout or not all(map(is_, after.tensors, tensors))
        ):
            raise ChangesItsInputs
        return result

    return run


class ChangesItsInputs(Unsupported):
    def __init__(self) -> None:
        super().__init__("it changes its arguments")


def stand_in_for(tensor: Tensor, values: Tensor | None = None) -> Tensor:
    """A new leaf, with the same memory unless it is given other `values`."""
    leaf = (tensor if values is None else values).detach()
    if isinstance(tensor, Parameter):
        leaf = Parameter(leaf, tensor.requires_grad)
        vars(leaf).update(vars(tensor))
        return leaf
    return leaf.requires_grad_(tensor.requires_grad)


def backward(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor | None], *, keep_graph: bool = False
) -> None:
    """On this thread, where it can be followed and captured, and outside autocast, as in a script."""
    pairs = [
        (output, gradient)
        for output, gradient in zip(outputs, gradients)
        if gradient is not None and output.requires_grad
    ]
    if pairs:
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(pairs[0][0].device.type, enabled=False),
        ):
            private.run_backward(*zip(*pairs), keep_graph=keep_graph)


class Rehearsal:
    def __init__(self, module: Module, footprint: Footprint, inputs: Flat) -> None:
        self.footprint, self.inputs, self.device = footprint, inputs, footprint.device
        self.side_effect: str | None = None
        """What its passes were seen to do that no graph would repeat."""
        self.has_drawn = False
        """Whether a pass has drawn from the device's generator."""
        self.activation_bytes = 0
        """What the latest forward pass has left on a GPU."""
        self._module = module
        self._look()

    def _look(self) -> None:
        self.watch = StateWatch([self._module, *self.inputs.opaque], self.footprint)
        self.weights = [
            tensor for tensor in (*self.watch.tensors, *self.watch.others) if tensor.requires_grad
        ]
        self._random = RandomState(self.device, self.watch.generators)
        self._saved: list[tuple[Tensor, Tensor]] = []
        self._unsaved: list[Tensor] = []
        size_bytes = 0
        tensors = [tensor for tensor in self.watch.tensors if not tensor.is_inference()]
        for tensor in sorted(tensors, key=lambda tensor: (isinstance(tensor, Parameter), tensor.nbytes)):
            size_bytes += tensor.nbytes
            if size_bytes <= MOST_SAVED_BYTES:
                self._saved.append((tensor, tensor.detach().clone()))
            else:
                self._unsaved.append(tensor)
        self._storages = [(tensor, tensor.data) for tensor in tensors]
        self._versions = list(map(version_of, self._unsaved))
        self._arrays = [
            (array, array.clone() if isinstance(array, Tensor) else array.copy())
            for array in self.watch.arrays
        ]

    def reference(self, run: Pass, used: Used | None = None) -> Results:
        """The results that others are held to. If the pass runs new code, the watch grows to cover it."""
        known = len(self.footprint.codes)
        results = self.run(run, used, is_followed=True)
        if len(self.footprint.codes) > known:
            weights = list(map(id, self.weights))
            self._look()
            if list(map(id, self.weights)) != weights:
                results = self.run(run, used)
        if not comparison.is_finite(results):
            raise Inconclusive
        return results

    def run(
        self, run: Pass, used: Used | None = None, *, nudge: Nudge = _NO_NUDGE, is_followed: bool = False
    ) -> Results:
        """With `used` None, the backward pass starts from the scalar outputs, or else from all."""
        inputs = [stand_in_for(tensor, nudge.of(tensor).clone()) for tensor in self.inputs.tensors]
        versions = [0 if tensor.is_inference() else version_of(tensor) for tensor in inputs]
        with self.leaving_no_trace(), self.stand_ins(nudge) as weights:
            with self.footprint.following() if is_followed else nullcontext():
                before_bytes = allocated_bytes(self.device)
                outputs = run(inputs)
                self.activation_bytes = allocated_bytes(self.device) - before_bytes
            self._refuse_other_weights(outputs.tensors)
            with self.footprint.following() if is_followed else nullcontext():
                given = self.output_gradients(outputs.tensors, used)
                backward(outputs.tensors, [None if each is None else nudge.of(each) for each in given])
            if versions != [0 if tensor.is_inference() else version_of(tensor) for tensor in inputs]:
                self.side_effect = str(ChangesItsInputs())
            gradients = [leaf.grad for leaf in (*weights, *inputs)]
            return self.results(outputs, gradients)

    def results(self, outputs: Flat, gradients: list[Tensor | None]) -> Results:
        """Those of a pass that has just run."""
        changed = {id(tensor): tensor.detach().clone() for tensor, _ in self._changed()}
        # An output may be a buffer, which is about to be put back.
        values = [
            tensor.detach().clone() if id(tensor) in changed else tensor.detach()
            for tensor in outputs.tensors
        ]
        return Results(outputs.layout, values, gradients, changed, device_generator(self.device).get_state())

    def output_gradients(self, outputs: Sequence[Tensor], used: Used | None) -> list[Tensor | None]:
        """Made up, as the script's loss is still to come, but the same for each pass."""
        if used is None:
            used = tuple(output.requires_grad and not output.dim() for output in outputs)
            used = used if any(used) else tuple(output.requires_grad for output in outputs)
        scale = _FP16_LOSS_SCALE if torch.float16 in self.footprint.autocast_types else 1.0
        gradients: list[Tensor | None] = []
        for place, output in enumerate(outputs):
            if place >= len(used) or not used[place]:
                gradients.append(None)
            elif output.dim():
                generator = torch.Generator(output.device).manual_seed(place)
                values = torch.randn(
                    output.shape, generator=generator, device=output.device, dtype=output.dtype
                )
                gradients.append(values.mul_(math.sqrt(scale / max(output.numel(), 1))))
            else:
                gradients.append(torch.full_like(output, scale))
        return gradients

    @contextmanager
    def stand_ins(self, nudge: Nudge = _NO_NUDGE) -> Iterator[list[Tensor]]:
        """Gives those of the weights that need a gradient."""
        originals = [*self.watch.tensors, *self.watch.others] if nudge.share else self.weights
        new = {
            id(tensor): stand_in_for(tensor, nudge.of(tensor))
            for tensor in originals
            if tensor.requires_grad
            or (isinstance(tensor, Parameter) and tensor.numel() <= _MOST_NUDGED_VALUES)
        }
        with self.watch.slots.replaced(new):
            try:
                yield [new[id(weight)] for weight in self.weights]
            finally:
                torch.clear_autocast_cache()
                if not (nudge.share or self.watch.is_unchanged()):
                    self.side_effect = f"each call changes {self.watch.name_of_the_change()}"

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        with own_work.extra_pass():
            try:
                yield
            finally:
                self._put_back()
        if list(map(version_of, self._unsaved)) != self._versions:
            raise Unsupported("each call changes one of its large weights")

    # Leaving no trace

    def _refuse_other_weights(self, outputs: list[Tensor]) -> None:
        """One with no stand-in would get a gradient."""
        real = set(map(id, self.watch.tensors))
        stand_ins = self.watch.slots.held_ids()
        for key, leaf in Graph(outputs).leaves.items():
            if key in real or (isinstance(leaf, Parameter) and key not in stand_ins):
                raise Unsupported("it uses a weight by a way that cannot be followed")

    def _changed(self) -> list[tuple[Tensor, Tensor]]:
        """By their values, since batch norm and `.data` leave a tensor's version as it is."""
        pairs = [(tensor, saved) for tensor, saved in self._saved if tensor.shape == saved.shape]
        flags = torch.stack([(tensor != saved).any() for tensor, saved in pairs]).tolist() if pairs else []
        return [pair for pair, has_changed in zip(pairs, flags) if has_changed]

    def _put_back(self) -> None:
        if self._random.host_has_drawn():
            self.side_effect = "it draws random numbers on the host"
        self.has_drawn = self.has_drawn or self._random.device_has_drawn()
        self._random.restore()
        for tensor, data in self._storages:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
        for tensor, saved in self._changed():
            tensor.data.copy_(saved)
        if not self.watch.is_unchanged():
            self.watch.slots.restore()
            for array, values in self._arrays:
                if (array != values).any():
                    array[...] = values
