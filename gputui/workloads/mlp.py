"""Five linear layers learn the identity: small enough that what it tests is the communication."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from gputui.config.schema import MlpParams
from gputui.protocol.facts import Facts
from gputui.workloads.base import Context, Training, adamw

SIZES = (128, 1024, 512, 256, 128, 128)


def build(params: MlpParams, context: Context) -> Training:
    context.report.facts(Facts(dtype="fp32"))
    with context.device:
        model = nn.Sequential(*(nn.Linear(size, following) for size, following in pairwise(SIZES)))
    return Training(
        model=model,
        batch=lambda: torch.rand(params.batch_size, SIZES[0], device=context.device),
        # The summed squared error of 64 samples, whatever the batch size, so that one limit serves all.
        loss=lambda model, x: F.mse_loss(model(x), x, reduction="sum") * (64 / len(x)),
        optimizer=adamw(model.parameters(), params.lr, weight_decay=0),
    )
