"""Checksums by which the analysis compares a job's ranks. The ranks themselves exchange nothing."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from gputui.probe.core.backward.losses import BackwardPass
from gputui.probe.core.observer import NEVER, ObserverContext
from gputui.probe.core.steps.deferred import Numbers
from gputui.probe.observers.inspection.base import COMPARED_BATCHES, Inspection
from gputui.protocol import frames
from gputui.protocol.facts import Facts
from gputui.torch_private.inspection import DDP_BEFORE_FORWARD
from gputui.torch_tools import summaries
from gputui.torch_tools.modules import Models
from gputui.torch_tools.patching import AnyFunction, is_compiling
from gputui.torch_tools.process import rank_and_size
from gputui.torch_tools.tensors import parts_of

_STEPS = (1, 3, 9, 25, 121, 1_201)
"""The weights are compared at the start of these. Ranks that average now and then have just done so."""
_MOST_WEIGHTS = 200


class Replicas(Inspection):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._steps = list(_STEPS)
        self._keys: list[int] = []
        """The ids of the weights that are compared."""
        self._inputs: list[int] = []
        self._inputs_wanted = COMPARED_BATCHES
        self.patches.wrap(torch.nn.parallel.DistributedDataParallel, DDP_BEFORE_FORWARD, self._wrap_forward)

    def next_needed_step(self) -> int:
        return self._steps[0] if self._steps else NEVER

    def pass_starts(self, backward: BackwardPass) -> None:
        if not (self._steps and backward.trains) or (step := self.step) < self._steps[0]:
            return
        is_due, is_first = self._steps.pop(0) == step, not self._keys
        weights = {id(weight): weight for weight in self.script.optimizers.weights() if weight.requires_grad}
        if not (self.script.layout.keeps_gradients and self._are_whole_on_each_rank(weights)):
            self._steps = []
            return
        if is_first:
            matrices = [key for key, weight in weights.items() if weight.dim() > 1] or list(weights)
            self._keys = matrices[:: len(matrices) // _MOST_WEIGHTS + 1]
        sums = summaries.checksums({key: weights[key] for key in self._keys if key in weights})
        if len(sums) < len(self._keys):
            self._steps = []
        elif is_due:
            self.read_later(sums, partial(self._send_weights, step, self._names() if is_first else []))

    def _wrap_forward(self, original: AnyFunction) -> AnyFunction:
        def before_forward(model: object, /, *arguments: Any, **options: Any) -> Any:
            if not is_compiling() and self._inputs_wanted:
                self.patches.run(self._model_called, (arguments, options))
            return original(model, *arguments, **options)

        return before_forward

    def _model_called(self, inputs: object) -> None:
        """Takes the arguments of DDP's `forward`. A script may slice a batch after it has loaded it."""
        if torch.is_grad_enabled() and not self.recording.capture:
            self._inputs_wanted -= 1
            given = [part for part in parts_of(inputs) if isinstance(part, torch.Tensor)]
            use = partial(self._add_input, frames.current_users())
            self.read_later(summaries.checksums(dict(enumerate(given))), use)

    def _are_whole_on_each_rank(self, weights: dict[int, torch.Tensor]) -> bool:
        if rank_and_size()[1] == 1 or not (weights and torch.distributed.is_initialized()):
            return False
        if any("LocalSGD" in type(optimizer).__name__ for optimizer in self.script.optimizers.all()):
            return False
        return not any(hasattr(weight, "placements") for weight in weights.values())

    def _names(self) -> list[str]:
        if rank_and_size()[0]:
            return []
        models = Models()
        return [models.name(key) or "a parameter outside any module" for key in self._keys]

    def _send_weights(self, step: int, names: list[str], sums: Numbers) -> None:
        self.recording.send("checksums", step=step, weights=[sums[key] for key in self._keys], names=names)

    def _add_input(self, line: frames.Frame | None, sums: Numbers) -> None:
        self._inputs.append(hash(tuple(sorted(sums.items()))) % 2**32)
        if len(self._inputs) == COMPARED_BATCHES:
            self.recording.facts(Facts(input_checksums=self._inputs, batches_line=line and str(line)))
