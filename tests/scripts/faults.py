"""faults.py DEVICE [FAULT...]: a training loop that is healthy until a fault is named.

On a CPU the clock is scripted, so that a step takes what this file says however busy the machine is.
"""

import os
import sys
import time

import gloo_group
import torch
from pacing import script_the_clock
from torch.utils.data import DataLoader

device, *faults = sys.argv[1:]
on_gpu, rank = device == "cuda", int(os.environ.get("RANK", 0))
width, rows = (4096, 4096) if on_gpu and "tiny" not in faults else (64, 8)
MIN_STEPS = 70
MIN_GPU_SECONDS = 6 if "leak" in faults else 2  # NVML needs time for its readings.


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if "slow_data" in faults or ("cold" in faults and index < 12):
            time.sleep(0.03)
        if "bursts" in faults and index % 4 == 0:
            time.sleep(0.06)
        return index


def pause(step):
    if not on_gpu:
        time.sleep(0.015)  # The step's own work.
    if "slow_rank" in faults and rank == 1:
        time.sleep(0.03)
    if "slowing" in faults:
        time.sleep(0.0005 * step)
    if "pauses" in faults and step % 15 == 0:
        time.sleep(0.25)


torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(width, width, device=device) for _ in range(4)))
if "RANK" in os.environ:
    gloo_group.join()
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1) if on_gpu else None  # It takes seconds to import.
x, kept = torch.randn(rows, width, device=device), []
if "nearly_full" in faults:
    kept.append(torch.empty(int(0.95 * torch.cuda.mem_get_info()[0]), dtype=torch.uint8, device=device))
if "fragmented" in faults:
    free = torch.cuda.mem_get_info()[0]
    # Each block is a little too large for the hole that the one before has left.
    for size in range(19):
        torch.empty(free // 20 + size * 2**22, dtype=torch.uint8, device=device)
if not on_gpu:
    script_the_clock()

for step, _ in enumerate(DataLoader(Rows()), 1):
    if step == 3:
        started = time.monotonic()
    with torch.autocast(device, torch.bfloat16, enabled=on_gpu and "fp32" not in faults):
        loss = (model(x) - x).float().square().mean()
    if "syncs" in faults:
        for row in x[:200]:
            row.sum().item()
    if "bad_batches" in faults and step in (50, 51, 52):
        loss = loss * 3
    pause(step)
    if "leak" in faults or ("cache" in faults and step < 15):
        kept.append(torch.ones(10**6, device=device))
    model.zero_grad()
    loss.backward()
    if optimizer:
        optimizer.step()
    if step >= MIN_STEPS and (not on_gpu or time.monotonic() - started > MIN_GPU_SECONDS):
        break
if "RANK" in os.environ:
    del model
    gloo_group.leave()
