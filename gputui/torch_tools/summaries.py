"""One number for a whole tensor, computed where the tensor lies, and with no copy of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch

from gputui.torch_private import inspection as private
from gputui.torch_tools import tensors

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DEVICES = ("cpu", "cuda", "xpu", "mps")
"""On a lazy device, such as XLA's, one more operation would change the script's graph."""


def readable(tensor: torch.Tensor) -> torch.Tensor | None:
    """This process's values of a tensor, unless they are of an unusual kind or are not there."""
    values = tensors.plain_values(tensor)
    if type(values) is not torch.Tensor or values.device.type not in _DEVICES or values.is_nested:
        return None
    if values.is_sparse:
        values = private.sparse_values(values)
    if values.layout is not torch.strided or values.is_quantized or not values.numel():
        return None
    # FSDP frees the storage of a weight that is not in use, and reading it would crash.
    if not values.untyped_storage().nbytes():
        return None
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def checksums(by_key: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """The sum of the bits of each tensor that is readable. It is exact, so the least change shows."""
    sums = {}
    for key, tensor in by_key.items():
        if (values := readable(tensor)) is not None:
            integers = _INTEGERS[values.element_size()]
            sums[key] = values.view(integers).sum(dtype=integers)
    return sums


def largest(by_key: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """The largest magnitude in each tensor that is readable. It is NaN if any value is."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = {}
    for key, tensor in by_key.items():
        values = readable(tensor)
        if values is not None and values.is_floating_point() and values.element_size() > 1:
            groups.setdefault((values.device, values.dtype), {})[key] = values
    found: dict[int, torch.Tensor] = {}
    for (device, _), group in groups.items():
        if device.type == "cpu":  # There a norm is ten times as slow.
            for key, values in group.items():
                low, high = values.aminmax()
                found[key] = torch.maximum(-low, high)
        else:
            found.update(zip(group, private.largest_magnitudes(list(group.values()))))
    return found


def all_finite(scalars: Iterable[torch.Tensor]) -> bool:
    """It waits for the device, but only once for each."""
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for scalar in scalars:
        groups.setdefault((scalar.device, scalar.dtype), []).append(scalar)
    return all(torch.stack(group).isfinite().all() for group in groups.values())
