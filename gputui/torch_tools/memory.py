"""What a device's memory is used for: during a run, and at the moment when it runs out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from gputui.protocol.facts import Facts
from gputui.protocol.series import StepSeries
from gputui.torch_private import profiling as private
from gputui.torch_private.core import is_built
from gputui.torch_tools import modules, tensors
from gputui.torch_tools.device import memory_readings


class Held(NamedTuple):
    """A storage that outlasts a step."""

    part: str
    """One of "weights", "gradients" and "optimizer"."""
    size_bytes: int
    weight: int
    """The id of the weight or the buffer that it belongs to."""


def held_storages(device: torch.device) -> dict[int, Held]:
    """The weights, gradients and optimizer state on a device, by address. Each storage counts once."""
    instances = modules.instances_of(torch.nn.Module, torch.optim.Optimizer)
    layers = [found for found in instances if isinstance(found, torch.nn.Module) and is_built(found)]
    optimizers = [vars(found) for found in instances if isinstance(found, torch.optim.Optimizer)]
    weights = [weight for layer in layers for weight in modules.own_weights(layer).values()]
    groups = [group for optimizer in optimizers for group in optimizer.get("param_groups", ())]
    weights += [weight for group in groups for weight in group["params"]]
    buffers = [buffer for layer in layers for buffer in modules.own_buffers(layer)]
    candidates: list[tuple[str, object, torch.Tensor]] = [
        ("weights", weight, weight) for weight in (*weights, *buffers)
    ]
    candidates += [("gradients", weight.grad, weight) for weight in weights if weight.is_leaf]
    for optimizer in optimizers:
        candidates += [
            ("optimizer", state, weight) for weight, state in list(optimizer.get("state", {}).items())
        ]
    found: dict[int, Held] = {}
    for part, value, weight in candidates:
        for address, size_bytes in _storages(value, device):
            found.setdefault(address, Held(part, size_bytes, id(weight)))
    return found


def held_gb(storages: dict[int, Held]) -> dict[str, float]:
    sizes = dict.fromkeys(("weights", "gradients", "optimizer"), 0.0)
    for held in storages.values():
        sizes[held.part] += held.size_bytes / 1e9
    return sizes


def held_facts(device: torch.device) -> Facts:
    return Facts(held_gb=held_gb(held_storages(device)))


def report_shortages(send: Callable[..., None]) -> None:
    """`send` is given the type and the fields of a record."""
    when_it_runs_out(lambda index, asked_bytes: send("shortage", **_shortage(index, asked_bytes)))


def _shortage(index: int, asked_bytes: int) -> dict[str, Any]:
    device = torch.device("cuda", index)
    readings, split = memory_readings(device), held_gb(held_storages(device))
    allocated_gb = readings[StepSeries.ALLOCATED_GB]
    split["activations"] = max(allocated_gb - sum(split.values()), 0)
    split["cached"] = readings[StepSeries.RESERVED_GB] - allocated_gb
    return {"split_gb": split, "asked_gb": asked_bytes / 1e9}


def when_it_runs_out(report: Callable[[int, int], None]) -> None:
    """Calls `report` with a card's index and the bytes asked for, before torch raises its error.

    Only then is everything still in place. This does not start CUDA, and costs nothing until then.
    """

    def observe(index: int, asked_bytes: int, *_: object) -> None:
        with suppress(Exception):  # It would take the place of the script's own error.
            report(index, asked_bytes)

    def attach() -> None:
        with suppress(Exception):
            private.observe_out_of_memory(observe)

    private.when_cuda_starts(attach)


def _storages(value: object, device: torch.device) -> Iterator[tuple[int, int]]:
    """The address and the size of each storage in a value that lies on the device."""
    if isinstance(value, (list, tuple, Mapping)):
        for item in list(value.values()) if isinstance(value, Mapping) else value:
            yield from _storages(item, device)
    elif isinstance(value, torch.Tensor) and (local := tensors.local(value)).device == device:
        if hasattr(local, "__tensor_flatten__"):  # A quantized tensor, for one, is made of others.
            yield from _storages([getattr(local, name) for name in local.__tensor_flatten__()[0]], device)
        elif local.is_sparse:
            yield from _storages(private.sparse_parts(local), device)
        else:
            with suppress(RuntimeError, ValueError, NotImplementedError):
                storage = local.untyped_storage()
                yield storage.data_ptr(), storage.nbytes()
