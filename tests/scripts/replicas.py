"""replicas.py DEVICE WAY, under torchrun: data-parallel training that is right, or wrong in one way."""

import sys

import gloo_group
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

device, way = sys.argv[1:]
gloo_group.join()
torch.manual_seed(0)
x = torch.randn(256, 8)
rows = TensorDataset(x, x[:, :3].argmax(1))
sampler = None if way == "no_sampler" else DistributedSampler(rows)
loader = DataLoader(rows, 8, sampler=sampler, shuffle=sampler is None)
bare = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3)).to(device)
wrapped = bare if way == "by_hand" else nn.parallel.DistributedDataParallel(bare)
model = bare if way == "past_the_wrapper" else wrapped
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(2):
    if sampler:
        sampler.set_epoch(epoch)
    for inputs, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
        if way == "by_hand":
            for weight in model.parameters():
                distributed.all_reduce(weight.grad)
        optimizer.step()
del model, wrapped
gloo_group.leave()
