"""How far the results of two passes lie apart, and whether rounding can explain that."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gputui.speedups.check.values import Layout

_NEGLIGIBLE = 0.1
"""A tensor is judged by its own size, or by this share of the others' if it is smaller.

The gradient of a bias before a batch norm is nothing but rounding.
"""


class Results(NamedTuple):
    layout: Layout
    outputs: list[Tensor]
    gradients: list[Tensor | None]
    """Those of the weights, and then those of the inputs."""
    changed: dict[int, Tensor]
    """The new values of the tensors that the pass has changed, such as running statistics, by id."""
    random_state: Tensor


class Deviation(NamedTuple):
    """Relative differences, by the Euclidean norm."""

    outputs: tuple[float, ...]
    gradients: float
    """The largest of any one tensor, as for the buffers."""
    buffers: float

    def beyond(self, floor: float, spreads: Sequence[Deviation] = (), times: float = 1) -> str | None:
        """In words, what differs by more than `floor`, and by over so many `times` each of the spreads."""
        names = ["outputs"] * len(self.outputs) + ["gradients", "buffers"]
        for name, found, *others in zip(names, self._values(), *(spread._values() for spread in spreads)):
            if not found <= max([floor, *(times * other for other in others if math.isfinite(other))]):
                amount = f" by {found:.1%}" if 0.001 <= found < 10 else ""
                return f"its {name} differ from the plain ones{amount}"
        return None

    def _values(self) -> list[float]:
        return [*self.outputs, self.gradients, self.buffers]


def difference(results: Results, reference: Results) -> Deviation:
    changed = list({**reference.changed, **results.changed})
    outputs = [
        largest_error([found], [expected]) for found, expected in zip(results.outputs, reference.outputs)
    ]
    return Deviation(
        tuple(outputs)
        if results.layout == reference.layout
        else (math.inf,) * max(len(reference.outputs), 1),
        largest_error(results.gradients, reference.gradients),
        largest_error(list(map(results.changed.get, changed)), list(map(reference.changed.get, changed))),
    )


def largest_error(found: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> float:
    """Infinite if a tensor is missing, or has another shape or type."""
    pairs = []
    for one, other in zip(found, expected):
        if one is None or other is None:
            if one is not other:
                return math.inf
        elif one.shape != other.shape or one.dtype != other.dtype:
            return math.inf
        elif one.numel():
            pairs.append((_dense(one), _dense(other)))
    if not pairs:
        return 0
    device = pairs[0][0].device
    norms = torch.stack([_norms(one, other).to(device) for one, other in pairs]).tolist()
    counts = [other.numel() for _, other in pairs]
    typical = math.sqrt(sum(size**2 for _, size in norms) / sum(counts))
    errors = [
        error and error / max(size, _NEGLIGIBLE * typical * math.sqrt(count), sys.float_info.min)
        for (error, size), count in zip(norms, counts)
    ]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def is_finite(results: Results) -> bool:
    """Outputs may hold a mask's -inf."""
    flaws = [output.isnan().any() for output in results.outputs]
    flaws += [~_dense(gradient).isfinite().all() for gradient in results.gradients if gradient is not None]
    return not (flaws and torch.stack([flaw.to(flaws[0].device) for flaw in flaws]).any())


def _dense(tensor: Tensor) -> Tensor:
    return tensor.to_dense() if tensor.is_sparse else tensor


def _norms(found: Tensor, expected: Tensor) -> Tensor:
    """That of the difference, and that of what is expected."""
    if not (expected.is_floating_point() or expected.is_complex()):
        found, expected = found.float(), expected.float()
    wide = torch.promote_types(expected.dtype, torch.float32)
    apart = (found - expected).masked_fill_(found == expected, 0)
    sizes = [torch.linalg.vector_norm(values, dtype=wide) for values in (apart, expected.nan_to_num(0, 0, 0))]
    return torch.stack(sizes).double()
