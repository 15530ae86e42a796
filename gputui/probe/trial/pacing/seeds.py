"""Seeding a trial, so that trials start from the same weights and still show the script's own noise.

A script that seeds itself would give the same losses in every run. A speed-up that only draws other dropout
masks would then look harmful. So once the model is made, each draw goes its own way.
"""

from __future__ import annotations

import os
import random
import sys

import torch

from gputui.after_import import after_import

_LAST_BIT = 2**-23


def seed_the_start() -> None:
    """Seeds a script that sets no seed itself. Its ranks differ, as they would without one."""
    seed = int(os.environ.get("RANK") or 0)
    random.seed(seed)
    torch.manual_seed(seed)
    after_import("numpy.random", lambda module: module.seed(seed))


def branch(draw: int) -> None:
    """Seeds each generator from its own state and the draw, so that ranks that agreed still do."""
    random.seed(random.getrandbits(31) + draw)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(int(numpy_random.randint(2**30)) + draw)
    torch.manual_seed(int(torch.randint(2**30, (), device="cpu")) + draw)


def nudge(optimizer: torch.optim.Optimizer, draw: int) -> None:
    """Moves the weights in their last bits. A script with no random numbers has only rounding for noise."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if draw and type(weight) is torch.nn.Parameter and weight.dtype == torch.float32:
                weight.data.mul_(1 + (draw % 8 + 1) * _LAST_BIT)
