"""Says whether the results of a pass differ from the plain ones by more than rounding explains.

How much that is depends on the model: in a deep one in bf16, a last digit moves the gradients by several per
cent. So it is measured, by running the plain pass with its weights and inputs moved in their last digit.
"""

from __future__ import annotations

import torch
from torch import Tensor

from gputui.speedups.check.comparison import Deviation, Results, difference
from gputui.speedups.check.rehearsal import Nudge, Pass, Rehearsal, Used
from gputui.speedups.check.values import Flat
from gputui.torch_tools.device import uses_tf32

_LEAST_TOLERANCE, _LEAST_NUDGE = 1e-5, 1e-6
_MOST_NUDGES = 3
"""One may not do, as a count or a ReLU moves in jumps."""
_TF32_EPSILON = 2**-10
_ROUGH_TOLERANCE = 0.25


def disagreement(
    rehearsal: Rehearsal, results: Results, reference: Results, plain: Pass, used: Used | None = None
) -> str | None:
    """What differs, in words, or None."""
    if not torch.equal(results.random_state, reference.random_state):
        return "it draws other random numbers"
    epsilon, found = _epsilon(rehearsal), difference(results, reference)
    floor = max(2 * epsilon, _LEAST_TOLERANCE)
    spreads: list[Deviation] = []
    while (reason := found.beyond(floor, spreads)) and len(spreads) < _MOST_NUDGES:
        nudged = rehearsal.run(plain, used, nudge=Nudge(max(epsilon, _LEAST_NUDGE), seed=len(spreads)))
        spreads.append(difference(nudged, reference))
    return reason


def gross_disagreement(rehearsal: Rehearsal, results: Results, reference: Results, plain: Pass) -> str | None:
    """The same for a pass that may be in bf16, and draw other numbers. It always runs one more pass."""

    def with_other_draws(tensors: list[Tensor]) -> Flat:
        torch.rand(1, device=rehearsal.device)
        return plain(tensors)

    spread = difference(
        rehearsal.run(with_other_draws, nudge=Nudge(torch.finfo(torch.bfloat16).eps)), reference
    )
    return difference(results, reference).beyond(_ROUGH_TOLERANCE, [spread], times=2)


def _epsilon(rehearsal: Rehearsal) -> float:
    """The spacing near 1 of the coarsest numbers that a pass computes with."""
    watch = rehearsal.watch
    types = {tensor.dtype for tensor in watch.tensors} | rehearsal.footprint.autocast_types | {torch.float32}
    spacings = [torch.finfo(dtype).eps for dtype in types if dtype.is_floating_point and dtype.itemsize > 1]
    runs_cudnn = any(tensor.dim() > 2 for tensor in watch.tensors)
    runs_cudnn = runs_cudnn or any(isinstance(module, torch.nn.RNNBase) for module in watch.modules)
    if rehearsal.device.type == "cuda" and (uses_tf32() or runs_cudnn):  # That uses TF32 by default.
        spacings.append(_TF32_EPSILON)
    return max(spacings)
