"""The `mlp` workload: five linear layers, so small that on several ranks it tests the communication."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from gputui.config.schema import MlpParams
from gputui.protocol.facts import Facts
from gputui.workloads.base import Context, Training, adamw

SIZES = (128, 1024, 512, 256, 128, 128)


def build(params: MlpParams, context: Context) -> Training:
    """It learns the identity."""
    context.sender.facts(Facts(dtype="fp32"))
    with context.device:
        model = nn.Sequential(*(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(SIZES)))
    return Training(
        model=model,
        batch=lambda: torch.rand(params.batch_size, SIZES[0], device=context.device),
        # The summed squared error of 64 samples, whatever the batch size, so that one limit serves all.
        loss=lambda model, x: F.mse_loss(model(x), x, reduction="sum") * (64 / len(x)),
        optimizer=adamw(model.parameters(), params.lr, weight_decay=0),
    )
