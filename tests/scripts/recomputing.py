"""A model whose one block is checkpointed, and takes 100 ms each time that it runs, on a scripted clock."""

import os
import time

import torch
from pacing import script_the_clock
from torch.utils.checkpoint import checkpoint


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        clock.append(None)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def forward(self, x):
        return checkpoint(lambda x: self.block(Slow.apply(x)), x, use_reentrant=False)


script_the_clock()
clock, runs, model = [], [], Net()
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.RMSprop(model.parameters(), 1e-3)
for _ in range(400):
    clock.clear()
    optimizer.zero_grad()
    model(torch.randn(16, 4)).square().mean().backward()
    runs.append(len(clock))
    time.sleep(0.1 * len(clock))
    optimizer.step()
print(f"runs of the block: {runs[0]}, then {runs[-1]}\n", end="")
