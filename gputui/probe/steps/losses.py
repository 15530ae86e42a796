"""Finding the loss that a backward pass starts from, as the script itself would print it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gputui.probe import link
from gputui.probe.steps import tensors
from gputui.probe.steps.passes import Grade

_UNSCALED = "_gputui_unscaled"
"""On a scaled loss: the loss itself and its weight. Kept there, it holds no graph longer than the script."""


class Loss(NamedTuple):
    values: torch.Tensor
    """Plain, and with no graph."""
    factor: float = 1.0
    weights: torch.Tensor | None = None
    """The gradient that the script gave for the values, if it gave one."""

    def kept(self, grade: Grade, gpu: torch.device | None) -> Any:
        """One number, as a float or as a copy on the GPU."""
        if grade is Grade.ACTIVATIONS:
            return tensors.keep(tensors.worst(self.values), 1.0, gpu)
        if self.values.numel() != 1 or self.weights is not None:
            return tensors.keep(tensors.weighted_sum(self.values, self.weights), self.factor, gpu)
        return tensors.keep(self.values, self.factor, gpu)


class BackwardCall(NamedTuple):
    """The arguments of torch's engine, which `backward` and `autograd.grad` both call."""

    outputs: Sequence[Any]
    gradients: Sequence[Any]
    keep_graph: bool = False
    create_graph: bool = False
    inputs: Sequence[Any] = ()
    allow_unreachable: bool = True
    accumulate_grad: bool = True

    @property
    def is_for_parameters(self) -> bool:
        return any(isinstance(tensor, torch.nn.Parameter) for tensor in self.inputs)


class LossFinder:
    def __init__(self) -> None:
        self.declared: tuple[torch.Tensor, float] | None = None
        """While a library that scales by itself runs a pass: the loss that it was given, and its weight."""
        self.microbatch_weight: float | None = None
        """While a pipeline runs a step: the weight of each microbatch's loss."""
        self.in_a_trial = False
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
        self.scaler: Any = None
        """The one that scaled a loss last."""
        self.is_plain = True
        """Whether no library has ever said what the loss is, and every loss has been whole."""

    def scaled(self, loss: Any, result: Any, scaler: Any, factor: float = 1.0) -> None:
        """Notes that `result` stands for `loss` times `factor`. Both may be lists."""
        if isinstance(loss, torch.Tensor):
            # A subclass's `scale` may call its parent's.
            if result is not loss and result.requires_grad and _UNSCALED not in result.__dict__:
                result.__dict__[_UNSCALED], self.has_scaled = (loss, factor), True
                self._scaled_count, self.scaler = self._scaled_count + 1, scaler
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

    def unscaled(self, tensor: Any) -> tuple[Any, float]:
        """The loss as it was before it was scaled against underflow, and its weight."""
        found: tuple[Any, float] | None = tensor.__dict__.get(_UNSCALED)
        if found:
            self._scaled_count = max(self._scaled_count - 1, 0)
            return found
        scale = getattr(self.scaler, "_scale", None) if self._scaled_count else None
        self._scaled_count = 0
        # With a scale, the script has worked on the scaled loss, as in `scaler.scale(loss) / 2`.
        return (tensor if scale is None else tensor.detach() / scale.to(tensor.device)), 1.0

    def plain_scalar(self, outputs: Sequence[Any], gradients: Sequence[Any]) -> torch.Tensor | None:
        """The loss, if `backward` starts from one plain scalar with torch's own gradient. It saves `find`."""
        loss = outputs[0] if len(outputs) == 1 else None
        if type(loss) is not torch.Tensor or loss.dim() or id(gradients[0]) == self.given_gradient:
            return None
        if self.declared or self.microbatch_weight is not None or self.shared_by or self.in_a_trial:
            return None
        self.dtype = loss.dtype
        return self.plainly_unscaled(loss) if self.has_scaled else loss

    def find(self, call: BackwardCall) -> tuple[Grade, list[Loss]]:
        """What kind of pass it is, and the losses that it starts from. Raises if one cannot be read."""
        if self.declared or self.microbatch_weight is not None:
            self.is_plain = False
        if self.declared:
            return Grade.LOSS, [self._loss(*self.declared)]
        pairs = [pair for pair in zip(call.outputs, call.gradients) if isinstance(pair[0], torch.Tensor)]
        scalars = [output for output, _ in pairs if output.numel() == 1]
        if self.microbatch_weight is not None:
            losses = [self._loss(scalar, self.microbatch_weight) for scalar in scalars]
            return (Grade.LOSS if losses else Grade.ACTIVATIONS), losses
        if not call.accumulate_grad:
            return self._find_for_grad(call, [output for output, _ in pairs], scalars)
        if scalars and len(scalars) == len(pairs):
            given, self.given_gradient = self.given_gradient, None
            weights = [gradient if id(pairs[0][1]) == given else None for _, gradient in pairs]
            return Grade.LOSS, [self._loss(*self.unscaled(one), w) for one, w in zip(scalars, weights)]
        if not pairs:
            return Grade.UNREAD, []
        if any(_is_activation(output) for output, _ in pairs):
            return Grade.ACTIVATIONS, [Loss(tensors.plain_values(output)) for output, _ in pairs]
        losses = [self._loss(*self.unscaled(output), gradient) for output, gradient in pairs]
        return Grade.PER_SAMPLE, losses

    def _find_for_grad(
        self, call: BackwardCall, outputs: list[Any], scalars: list[Any]
    ) -> tuple[Grade, list[Loss]]:
        if not call.is_for_parameters:
            grade = Grade.INPUT_GRADIENT
        else:
            grade = Grade.INNER_GRADIENT if call.create_graph else Grade.WEIGHT_GRADIENT
        if grade is not Grade.WEIGHT_GRADIENT:
            outputs = scalars  # The derivative of a whole field, as for an equation, starts from no loss.
        if not outputs:
            return Grade.UNREAD, []
        # Their gradients are left out, as they may be a whole batch of them.
        return grade, [self._loss(*self.unscaled(output)) for output in outputs]

    def _loss(self, tensor: Any, factor: float, gradient: Any = None) -> Loss:
        if share := tensors.share_of(tensor):
            (self.shared_by, weight), self.is_plain = share, False
            factor *= weight
        elif self.shared_by:
            factor /= len(self.shared_by)  # Each of those ranks has all of this loss.
        self.dtype = tensor.dtype
        weights = None if gradient is None else tensors.plain_values(gradient)
        return Loss(tensors.plain_values(tensor), factor, weights)


def before_scaling(output: Any) -> Any:
    """The loss that a scaler was given, or the output itself if none was."""
    return getattr(output, "__dict__", {}).get(_UNSCALED, [output])[0]


def _is_activation(output: torch.Tensor) -> bool:
    """Whether it is more likely a stage's output than a loss for each sample. Only ranks have stages."""
    return link.rank_and_size()[1] > 1 and sum(size > 1 for size in output.shape) > 1
