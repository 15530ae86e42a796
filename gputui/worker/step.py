"""A preset's training step: forward, backward and update. It is the same on every engine."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from gputui.protocol.logged import SeriesName, stored_name
from gputui.protocol.series import Phase, Source, StepSeries
from gputui.torch_private.presets import fp32_norms
from gputui.workloads.base import Batch, Loss, Training

Outputs = list[tuple[SeriesName, Tensor]]
Mark = Callable[[Phase], None]
"""Called as each phase of a step ends."""


def column_for(output: str) -> SeriesName:
    """The series that one of a workload's results is stored in. Only a built-in one uses declared names."""
    if isinstance(output, StepSeries):
        return output
    return StepSeries.LOSS if output == "loss" else stored_name(output, Source.TRAINING)


class Objective(nn.Module):
    """A model and its loss as one module, which is what gets compiled."""

    def __init__(self, model: nn.Module, loss: Loss, autocast: torch.dtype | None = None) -> None:
        super().__init__()
        self.model = model
        self._loss = loss
        self._autocast = autocast

    def forward(self, *batch: Tensor) -> Mapping[str, Tensor]:
        if self._autocast is None:
            result = self._loss(self.model, *batch)
        else:
            # Casts that are cached across steps would go stale inside a captured graph.
            with torch.autocast(batch[0].device.type, self._autocast, cache_enabled=False):
                result = self._loss(self.model, *batch)
        losses = {"loss": result} if isinstance(result, Tensor) else result
        if (
            not isinstance(losses, Mapping)
            or "loss" not in losses
            or any(loss.dim() for loss in losses.values())
        ):
            raise TypeError('the loss must be a scalar tensor, or a dict of them that has "loss"')
        return losses


class TrainingStep:
    def __init__(
        self, training: Training, wrap: Callable[[nn.Module], nn.Module] = lambda module: module
    ) -> None:
        self._compile_parts = training.compile_parts
        self.local_objective = Objective(training.model, training.loss, training.autocast)
        self.objective = wrap(self.local_objective)
        """With ranks, the gradients of this one are averaged over them."""
        self.optimizer = training.optimizer
        self.parameters = list(training.model.parameters())

    def compile(self, *, autotune: bool) -> None:
        options = {"coordinate_descent_tuning": autotune}
        if self._compile_parts:
            self._compile_parts(partial(torch.compile, dynamic=False, options=options))
        else:
            self.local_objective.compile(dynamic=False, options=options)

    def __call__(self, batch: Batch, mark: Mark) -> Outputs:
        """Runs the step. Nothing here waits for the device, so it can be captured."""
        return self.passes(self.objective, batch, mark) + self.update(mark)

    def passes(self, objective: nn.Module, batch: Batch, mark: Mark) -> Outputs:
        losses = objective(*batch)
        mark(Phase.FORWARD)
        losses["loss"].backward()
        return [(column_for(name), value.detach().float()) for name, value in losses.items()]

    def update(self, mark: Mark) -> Outputs:
        mark(Phase.BACKWARD)
        # A parameter that the loss does not reach has no gradient, and that is no fault.
        grad_norm = _grad_norm([weight.grad for weight in self.parameters if weight.grad is not None])
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        is_finite = grad_norm.isfinite().float()
        mark(Phase.OPTIMIZER)
        return [(StepSeries.GRAD_NORM, grad_norm), (StepSeries.FINITE_GRADS, is_finite)]


def _grad_norm(grads: list[Tensor]) -> Tensor:
    """The norm of all gradients, in fp32: a sum of squares in bf16 is coarse, and in fp16 overflows."""
    dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    narrow = [grad.abs().float() if grad.element_size() > 4 else grad for grad in dense]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(fp32_norms(narrow)))
    return norm
