"""Finding the loss that a backward pass starts from, as the script itself would print it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from gputui.probe.core.backward.passes import BackwardKind
from gputui.probe.core.steps import scalars
from gputui.probe.core.steps.readout import Scalar
from gputui.torch_private.core import loss_scale
from gputui.torch_tools import tensors
from gputui.torch_tools.graph import Graph
from gputui.torch_tools.process import rank_and_size

_UNSCALED = "_gputui_unscaled"
"""On a scaled loss: the loss itself and its weight. Kept there, it holds no graph longer than the script."""


class Loss(NamedTuple):
    values: torch.Tensor
    """Plain, and with no graph."""
    factor: float = 1.0
    weights: torch.Tensor | None = None
    """The gradient that the script gave for the values, if it gave one."""

    def kept(self, kind: BackwardKind, gpu: torch.device | None) -> Scalar:
        """One number, as a float or as a copy on the GPU."""
        if kind is BackwardKind.ACTIVATIONS:
            return scalars.keep(tensors.worst(self.values), 1.0, gpu)
        if self.values.numel() != 1 or self.weights is not None:
            return scalars.keep(tensors.weighted_sum(self.values, self.weights), self.factor, gpu)
        return scalars.keep(self.values, self.factor, gpu)


class Capture:
    """What a CUDA graph holds. Its replays fire no hook, and leave their losses in these tensors."""

    def __init__(self) -> None:
        self.passes: list[tuple[BackwardKind, list[Loss]]] = []
        self.optimizer: weakref.ref[Optimizer] | None = None


@dataclass
class BackwardPass:
    """A call of torch's engine, by `backward` or `autograd.grad`. Do not keep it: it holds the graph."""

    outputs: Sequence[Any]
    """Tensors or, rarely, edges of the graph. So are `inputs`."""
    gradients: Sequence[torch.Tensor | None]
    keep_graph: bool = False
    create_graph: bool = False
    inputs: Sequence[Any] = ()
    allow_unreachable: bool = True
    accumulate_grad: bool = True
    """False for `autograd.grad`."""
    trains: bool = False
    """Whether it is sure to be for an update of the weights."""
    scaler: GradScaler | None = None
    """The one that has scaled a loss last."""

    @cached_property
    def graph(self) -> Graph:
        """Walking it takes milliseconds, so it is for a few steps only."""
        return Graph(self.outputs)

    @property
    def is_for_parameters(self) -> bool:
        return any(isinstance(tensor, torch.nn.Parameter) for tensor in self.inputs)


class LossFinder:
    def __init__(self) -> None:
        self.declared: tuple[torch.Tensor, float] | None = None
        """While a library that scales by itself runs a pass: the loss that it was given, and its weight."""
        self.microbatch_weight: float | None = None
        """While a pipeline runs a step: the weight of each microbatch's loss."""
        self.is_finding_shapes = False
        """Whether a library is running passes on made-up values, only to learn their shapes."""
        self.shared_by: list[int] | None = None
        """Once a loss has been only this rank's share: the ranks whose shares add up to it."""
        self.dtype = torch.float32
        """That of the latest loss."""
        self.given_gradient: int | None = None
        """The id of the gradient that a script last gave to `backward`, as opposed to torch's own 1."""
        self.has_scaled = False
        self._scaled_count = 0
        """How many scaled losses have not been backpropagated yet."""
        self.scaler: GradScaler | None = None
        """The one that scaled a loss last."""
        self.is_plain = True
        """Whether no library has ever said what the loss is, and every loss has been whole."""

    def scaled(self, loss: object, result: Any, scaler: GradScaler | None, factor: float = 1.0) -> None:
        """Notes that `result` stands for `loss` times `factor`. Both may be lists."""
        if isinstance(loss, torch.Tensor):
            # A subclass's `scale` may call its parent's.
            if result is not loss and result.requires_grad and _UNSCALED not in result.__dict__:
                result.__dict__[_UNSCALED] = loss, factor
                self.has_scaled = True
                self._scaled_count += 1
                self.scaler = scaler
        elif isinstance(loss, (list, tuple)) and isinstance(result, (list, tuple)):
            for one_loss, one_result in zip(loss, result):
                self.scaled(one_loss, one_result, scaler, factor)

    def plainly_unscaled(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """`unscaled`, where that takes no work on the device and the loss has no weight. Otherwise None."""
        found: tuple[torch.Tensor, float] | None = tensor.__dict__.get(_UNSCALED)
        if found is None:
            return None if self._scaled_count else tensor
        if found[1] != 1:
            return None
        self._scaled_count = max(self._scaled_count - 1, 0)
        return found[0]

    def unscaled(self, tensor: torch.Tensor) -> tuple[torch.Tensor, float]:
        """The loss as it was before it was scaled against underflow, and its weight."""
        found: tuple[torch.Tensor, float] | None = tensor.__dict__.get(_UNSCALED)
        if found:
            self._scaled_count = max(self._scaled_count - 1, 0)
            return found
        scale = loss_scale(self.scaler) if self._scaled_count else None
        self._scaled_count = 0
        # With a scale, the script has worked on the scaled loss, as in `scaler.scale(loss) / 2`.
        return (tensor if scale is None else tensor.detach() / scale.to(tensor.device)), 1.0

    def plain_scalar(
        self, outputs: Sequence[Any], gradients: Sequence[torch.Tensor | None]
    ) -> torch.Tensor | None:
        """The loss, if `backward` starts from one plain scalar with torch's own gradient. It saves `find`."""
        loss = outputs[0] if len(outputs) == 1 else None
        if type(loss) is not torch.Tensor or loss.dim() or id(gradients[0]) == self.given_gradient:
            return None
        if self.declared or self.microbatch_weight is not None or self.shared_by or self.is_finding_shapes:
            return None
        self.dtype = loss.dtype
        return self.plainly_unscaled(loss) if self.has_scaled else loss

    def find(self, call: BackwardPass) -> tuple[BackwardKind, list[Loss]]:
        """What kind of pass it is, and the losses that it starts from. Raises if one cannot be read."""
        if self.declared or self.microbatch_weight is not None:
            self.is_plain = False
        if self.declared:
            return BackwardKind.LOSS, [self._loss(*self.declared)]
        pairs = [pair for pair in zip(call.outputs, call.gradients) if isinstance(pair[0], torch.Tensor)]
        single_values = [output for output, _ in pairs if output.numel() == 1]
        if self.microbatch_weight is not None:
            losses = [self._loss(scalar, self.microbatch_weight) for scalar in single_values]
            return (BackwardKind.LOSS if losses else BackwardKind.ACTIVATIONS), losses
        if not call.accumulate_grad:
            return self._find_for_grad(call, [output for output, _ in pairs], single_values)
        if single_values and len(single_values) == len(pairs):
            given, self.given_gradient = self.given_gradient, None
            weights = [gradient if id(pairs[0][1]) == given else None for _, gradient in pairs]
            losses = [
                self._loss(*self.unscaled(value), weight) for value, weight in zip(single_values, weights)
            ]
            return BackwardKind.LOSS, losses
        if not pairs:
            return BackwardKind.UNREAD, []
        if any(_is_activation(output) for output, _ in pairs):
            return BackwardKind.ACTIVATIONS, [Loss(tensors.plain_values(output)) for output, _ in pairs]
        losses = [self._loss(*self.unscaled(output), gradient) for output, gradient in pairs]
        return BackwardKind.PER_SAMPLE, losses

    def _find_for_grad(
        self, call: BackwardPass, outputs: list[torch.Tensor], single_values: list[torch.Tensor]
    ) -> tuple[BackwardKind, list[Loss]]:
        if not call.is_for_parameters:
            kind = BackwardKind.INPUT_GRADIENT
        else:
            kind = BackwardKind.INNER_GRADIENT if call.create_graph else BackwardKind.WEIGHT_GRADIENT
        if kind is not BackwardKind.WEIGHT_GRADIENT:
            outputs = (
                single_values  # The derivative of a whole field, as for an equation, starts from no loss.
            )
        if not outputs:
            return BackwardKind.UNREAD, []
        # Their gradients are left out, as they may be a whole batch of them.
        return kind, [self._loss(*self.unscaled(output)) for output in outputs]

    def _loss(self, tensor: torch.Tensor, factor: float, gradient: torch.Tensor | None = None) -> Loss:
        if share := tensors.share_of(tensor):
            self.shared_by, weight = share
            self.is_plain = False
            factor *= weight
        elif self.shared_by:
            factor /= len(self.shared_by)  # Each of those ranks has all of this loss.
        self.dtype = tensor.dtype
        weights = None if gradient is None else tensors.plain_values(gradient)
        return Loss(tensors.plain_values(tensor), factor, weights)


def before_scaling(output: object) -> object:
    """The loss that a scaler was given, or the output itself if none was."""
    return getattr(output, "__dict__", {}).get(_UNSCALED, [output])[0]


def _is_activation(output: torch.Tensor) -> bool:
    """Whether it is more likely a stage's output than a loss for each sample. Only ranks have stages."""
    return rank_and_size()[1] > 1 and sum(size > 1 for size in output.shape) > 1
