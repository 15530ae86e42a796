"""Scripts that a careless speed-up would make train another model. Each prints what must stay the same.

same_model.py SCRIPT [DEVICE]
"""

import argparse
import mmap
import multiprocessing
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, get_worker_info

device = sys.argv[2] if sys.argv[2:] else "cpu"
torch.manual_seed(0)
phase = 1
is_from_a_worker = mmap.mmap(-1, 600)
"""For each sample. It is no part of the sample, which must be the same wherever it is read."""


def train(model, batches, after_backward=lambda step: None):
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-2)
    for step, x in enumerate(batches):
        optimizer.zero_grad()
        (model(x.to(device)) - x.to(device)).square().mean().backward()
        after_backward(step)
        optimizer.step()
    print("same: weights", *(f"{weight.sum().item():.2f}" for weight in model.parameters()))


def with_a_slice_as_a_weight():
    model = nn.Linear(8, 8, device=device)
    model.weight = nn.Parameter(torch.randn(16, 16, device=device).t()[:8, :8])
    train(model, torch.randn(50, 16, 8))


def with_gradients_of_its_own():
    model = nn.Linear(8, 8)

    def lay_out_otherwise(step):
        if step > 20:
            model.weight.grad = model.weight.grad.t().contiguous().t()

    train(model, torch.randn(50, 16, 8), lay_out_otherwise)


class CallsItself(nn.Linear):
    def forward(self, x, depth=2):
        with torch.no_grad():
            guess = super().forward(x)
        return super().forward(self(x + guess, depth - 1) if depth else x)


def calling_itself():
    model = CallsItself(8, 8).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    for x in torch.randn(12, 16, 8, device=device):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    print("same:", model.weight.grad is not None, torch.is_autocast_enabled(device))


class Rows(Dataset):
    def __init__(self, counts=False):
        self.scale, self.settings, self.reads, self.counts = 1, {"shift": 0}, 0, counts
        self.options = argparse.Namespace(offset=0, step=0)
        self.rows = [{"words": [index], "tags": []} for index in range(600)]
        self.transform = nn.Hardtanh(-1e9, 1e9)

    def __len__(self):
        return 600

    def __getitem__(self, index):
        self.reads += self.counts
        value = phase * self.scale * index + self.settings["shift"] + self.options.offset + self.reads
        is_from_a_worker[index] = get_worker_info() is not None
        return self.transform(torch.tensor([value / 1000] * 8))


def read(dataset, change):
    """It prints a sum of each batch, and where its last batch came from."""
    loader, sums = DataLoader(dataset, 4), []

    def batches():
        for _ in range(2):
            for x in loader:
                sums.append(round(x.sum().item(), 2))
                yield x
                change(dataset, len(sums))
        print("from a worker:", all(is_from_a_worker[-4:]))

    train(nn.Linear(8, 8), batches())
    print("same:", sums)


def changing_its_dataset():
    def change(dataset, step):
        global phase
        dataset.scale += step == 40
        dataset.settings["shift"] += 500 * (step == 100)
        phase += step == 160
        dataset.transform.max_val = 0.3 if step >= 270 else dataset.transform.max_val

    read(Rows(), change)


def counting_steps_in_its_settings():
    def change(dataset, step):
        dataset.options.step = step
        dataset.options.offset += 500 * (step == 200)

    read(Rows(), change)


def scheduling_its_transform():
    read(Rows(), lambda dataset, step: setattr(dataset.transform, "max_val", step / 1000))


def changing_it_all_the_time():
    read(Rows(), lambda dataset, step: setattr(dataset, "scale", step))


def counting_its_reads():
    read(Rows(counts=True), lambda dataset, step: None)


def spawning():
    multiprocessing.set_start_method("forkserver")
    read(Rows(), lambda dataset, step: None)


print("same: the top level runs")
globals()[sys.argv[1]]()
