"""full_card.py WAY: a model of 0.54 GB that runs out of its share of the card, or fits.

It writes what its own tensors take to sizes.json.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn

way = sys.argv[1]
allowed_gb = {"weights": 0.4, "optimizer": 1.95}.get(way, 6.5)
torch.cuda.set_per_process_memory_fraction(allowed_gb * 1e9 / torch.cuda.mem_get_info()[1])


class Greedy(nn.Module):
    def forward(self, x):
        return x.repeat(1, 16).sin().view(len(x), 16, -1).mean(1)  # blamed: activations


def size_gb(tensors):
    return sum(one.nbytes for one in tensors if one is not None and one.is_cuda) / 1e9


def write_sizes():
    state = [value for one in optimizer.state.values() for value in one.values()]
    sizes = {
        "weights": size_gb(model.parameters()),
        "gradients": size_gb(weight.grad for weight in model.parameters()),
        "optimizer": size_gb(state),
    }
    Path("sizes.json").write_text(json.dumps(sizes))


model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(8)))
model.insert(4, Greedy())
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
try:
    model.cuda()
    for step in range(1, 31):
        rows = 8192 if way == "activations" and step == 5 else 16 if way == "optimizer" else 1024
        optimizer.zero_grad()
        model(torch.randn(rows, 4096, device="cuda")).square().mean().backward()
        optimizer.step()
finally:
    write_sizes()
