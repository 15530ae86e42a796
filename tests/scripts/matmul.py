"""matmul.py DEVICE STEPS [adam]: steps that are nothing but matrix products."""

import sys

import torch

device, steps = sys.argv[1], int(sys.argv[2])
size = 4096 if device == "cuda" else 640
weight, x = torch.randn(size, size, device=device, requires_grad=True), torch.randn(size, size, device=device)
optimizer = torch.optim.Adam([weight]) if "adam" in sys.argv else None


def multiply():
    return (x @ weight @ weight).mean()


for _ in range(steps):
    weight.grad = None
    multiply().backward()
    if optimizer:
        optimizer.step()
