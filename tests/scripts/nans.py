"""nans.py DEVICE NAME...: one model and loop for each name, in a process of its own, with that fault.

A comment of the form `# blamed: NAME` marks the line at which that NaN arises.
"""

import multiprocessing
import sys

import torch
import torch._dynamo  # An optimizer imports it, and that should happen only once.
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

DEVICE, BAD_STEP, STEPS = sys.argv[1], 6, 30
fault, step = None, 0


def now(name):
    return fault == name and step == BAD_STEP


class Attention(nn.Module):
    """Its causal mask holds -inf in every step."""

    def __init__(self):
        super().__init__()
        self.keys = nn.Linear(8, 8)
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))

    def forward(self, x):
        scores = x @ self.keys(x).mT + self.mask
        if now("masked_row"):
            scores = scores.masked_fill(torch.ones(4, 4, dtype=torch.bool, device=DEVICE), -torch.inf)
        return scores.softmax(-1) @ x  # blamed: masked_row


class Gate(nn.Module):
    def forward(self, x):
        shift = -1 if now("forward") or now("checkpointed") or now("compiled") else 1
        x = torch.log(x.sigmoid() + shift)  # blamed: forward checkpointed compiled
        edge = 0 if now("backward") or (fault == "always_skipped" and step >= BAD_STEP) else 1
        return x + torch.sqrt(x * 0 + edge)  # blamed: backward always_skipped


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Attention(), nn.Sequential(nn.Linear(8, 8), Gate())])
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if fault == "checkpointed" else block(x)
        return self.head(x.mean(1))


def train(name):
    global fault, step
    fault = name
    torch.manual_seed(0)
    model = Net().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    if fault == "compiled":
        model = torch.compile(model, backend="aot_eager")
    is_scaled = fault in ("overflows", "always_skipped")
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**20, enabled=is_scaled)
    for step in range(1, STEPS + 1):  # noqa: B007
        x, y = torch.randn(16, 4, 8), torch.randint(3, (16,), device=DEVICE)
        if now("input"):
            x[3, 1, 2] = torch.nan  # blamed: input
        if now("no_labels"):
            y.fill_(-100)
        if now("update"):
            optimizer.param_groups[0]["lr"] = torch.inf
        with torch.autocast(DEVICE, torch.float16, enabled=is_scaled):
            logits = model(x.to(DEVICE))
            loss = F.cross_entropy(logits, y)  # blamed: no_labels
        if now("loss"):
            loss = loss - torch.log(logits.softmax(1) * 0).mean()  # blamed: loss
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)  # blamed: update
        scaler.update()


for name in sys.argv[2:]:
    process = multiprocessing.get_context("fork").Process(target=train, args=(name,))
    process.start()
    process.join()
    assert process.exitcode == 0, name
