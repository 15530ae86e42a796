"""Untimed measurements that the checks need."""

import copy
import hashlib
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gputui.worker.step import Objective, column_for
from gputui.workloads.base import Batch, Training, dtype_name

_SAMPLED_WEIGHTS = 1_000_000


def cpu_reference(training: Training, batch: Batch) -> Callable[[], dict[str, float]]:
    """Copies the model to the CPU. Returns a function that gives the copy's losses in fp32.

    That function never touches the device or the model itself.
    """
    # Told what each tensor's copy is, deepcopy takes no second copy on the device.
    copies: dict[int, Tensor] = {id(buffer): _on_cpu(buffer) for buffer in training.model.buffers()}
    copies |= {id(weight): nn.Parameter(_on_cpu(weight)) for weight in training.model.parameters()}
    objective = Objective(copy.deepcopy(training.model, copies), training.cpu_loss or training.loss)
    inputs = [_in_fp32(_on_cpu(tensor)) for tensor in batch]

    @torch.no_grad()
    def losses() -> dict[str, float]:
        return {column_for(name): float(value) for name, value in objective.float()(*inputs).items()}

    return losses


def _on_cpu(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or not tensor.is_floating_point():
        return tensor.detach().to("cpu", copy=True)
    # A copy into fresh memory spends most of its time on page faults, on one core. Zeroing uses all cores.
    return torch.zeros_like(tensor, device="cpu").copy_(tensor.detach())


def _in_fp32(tensor: Tensor) -> Tensor:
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
