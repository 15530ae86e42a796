"""Untimed measurements that the checks need."""

import copy
import hashlib
from collections import Counter

import torch
from torch import Tensor, nn

from gputui.worker.step import Objective, column_for
from gputui.workloads.base import Batch, Training, dtype_name

_SAMPLED_WEIGHTS = 1_000_000


def cpu_reference(training: Training, batch: Batch) -> dict[str, float]:
    """The losses of an fp32 copy of the model on the CPU."""
    # Told what each tensor's copy is, deepcopy takes no second copy on the device.
    copies: dict[int, Tensor] = {id(buffer): _on_cpu(buffer) for buffer in training.model.buffers()}
    copies |= {id(weight): nn.Parameter(_on_cpu(weight)) for weight in training.model.parameters()}
    objective = Objective(copy.deepcopy(training.model, copies), training.cpu_loss or training.loss)
    with torch.no_grad():
        return {column_for(name): float(value) for name, value in objective(*map(_on_cpu, batch)).items()}


def _on_cpu(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to("cpu", copy=True)
    return tensor.float() if tensor.is_floating_point() else tensor


def sample_weights(model: nn.Module) -> Tensor:
    """An even sample of the trained weights, to tell how many of them an update changes."""
    weights = [weight.detach() for weight in model.parameters() if weight.requires_grad]
    # An odd stride does not stay in one column of a matrix.
    stride = (sum(weight.numel() for weight in weights) // _SAMPLED_WEIGHTS) | 1
    return torch.cat([weight.flatten()[::stride].float() for weight in weights]).cpu()


def weights_dtype(model: nn.Module) -> str | None:
    """The name of the dtype that most of the trained weights are kept in."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        if weight.requires_grad:
            sizes[weight.dtype] += weight.numel()
    return dtype_name(sizes.most_common(1)[0][0]) if sizes else None


def digest(model: nn.Module) -> str:
    """A SHA-256 of all the weights, to compare replicas."""
    hashed = hashlib.sha256()
    for weight in model.parameters():
        hashed.update(weight.detach().flatten().cpu().view(torch.uint8).numpy().data)
    return hashed.hexdigest()
