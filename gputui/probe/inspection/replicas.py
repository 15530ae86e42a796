"""Checksums by which the analysis compares a job's ranks. The ranks themselves exchange nothing."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from gputui.probe import link, summaries
from gputui.probe.inspection.data import COMPARED_BATCHES, parts_of
from gputui.probe.inspection.later import Later, Numbers
from gputui.probe.modules import Models
from gputui.probe.steps.optimizers import Optimizers
from gputui.probe.watcher import watcher
from gputui.protocol import frames
from gputui.protocol.facts import Facts

_STEPS = (1, 3, 9, 25, 121, 1_201)
"""The weights are compared at the start of these. Ranks that average now and then have just done so."""
_MOST_WEIGHTS = 200


class Replicas:
    def __init__(self, later: Later, optimizers: Optimizers) -> None:
        self._later, self._optimizers = later, optimizers
        self._steps = list(_STEPS)
        self._keys: list[int] = []
        """The ids of the weights that are compared."""
        self._inputs: list[int] = []
        self._inputs_wanted = COMPARED_BATCHES

    @property
    def next_step(self) -> int | None:
        return self._steps[0] if self._steps else None

    def stop(self) -> None:
        self._steps = []

    def before_pass(self, step: int) -> None:
        if self.next_step is None or step < self.next_step:
            return
        is_due, is_first = self._steps.pop(0) == step, not self._keys
        weights = {id(one): one for one in self._optimizers.weights() if one.requires_grad}
        if not self._are_whole_on_each_rank(weights):
            self.stop()
            return
        if is_first:
            matrices = [key for key, weight in weights.items() if weight.dim() > 1] or list(weights)
            self._keys = matrices[:: len(matrices) // _MOST_WEIGHTS + 1]
        sums = summaries.checksums({key: weights[key] for key in self._keys if key in weights})
        if len(sums) < len(self._keys):
            self.stop()
        elif is_due:
            self._later.read(sums, partial(self._send_weights, step, self._names() if is_first else []))

    def model_called(self, inputs: Any) -> None:
        """Takes the arguments of DDP's `forward`. A script may slice a batch after it has loaded it."""
        if self._inputs_wanted and torch.is_grad_enabled():
            self._inputs_wanted -= 1
            given = [part for part in parts_of(inputs) if isinstance(part, torch.Tensor)]
            use = partial(self._add_input, frames.current_users())
            self._later.read(summaries.checksums(dict(enumerate(given))), use)

    def _are_whole_on_each_rank(self, weights: dict[int, Any]) -> bool:
        if link.rank_and_size()[1] == 1 or not (weights and torch.distributed.is_initialized()):
            return False
        if any("LocalSGD" in type(one).__name__ for one in self._optimizers.all()):
            return False
        return not any(hasattr(weight, "placements") for weight in weights.values())

    def _names(self) -> list[str]:
        if link.rank_and_size()[0]:
            return []
        models = Models()
        return [models.name(key) or "a parameter outside any module" for key in self._keys]

    def _send_weights(self, step: int, names: list[str], sums: Numbers) -> None:
        watcher.send("checksums", step=step, weights=[sums[key] for key in self._keys], names=names)

    def _add_input(self, line: frames.Frame | None, sums: Numbers) -> None:
        self._inputs.append(hash(tuple(sorted(sums.items()))) % 2**32)
        if len(self._inputs) == COMPARED_BATCHES:
            watcher.facts(Facts(input_checksums=self._inputs, batches_line=line and str(line)))
