"""faults.py DEVICE [FAULT...]: a training loop that is healthy until a fault is named."""

import os
import sys
import time

import torch
from torch.utils.data import DataLoader

device, *faults = sys.argv[1:]
on_gpu, rank = device == "cuda", int(os.environ.get("RANK", 0))
width, rows = (64, 8) if "tiny" in faults else (4096, 4096) if on_gpu else (384, 256)
seconds = 2.0 if on_gpu else 1.2


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.03 * ("slow_data" in faults) + 0.06 * ("bursts" in faults and index % 4 == 0))
        time.sleep(0.03 * ("cold" in faults and index < 12))
        return index


torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(width, width, device=device) for _ in range(4)))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1) if on_gpu else None  # It takes seconds to import.
x, kept = torch.randn(rows, width, device=device), []
if {"nearly_full", "fragmented"} & set(faults):
    free = torch.cuda.mem_get_info()[0]
    kept.append(torch.empty(int(0.95 * free) * ("nearly_full" in faults), dtype=torch.uint8, device=device))
    # Each block is a little too large for the hole that the one before has left.
    for size in range(19 * ("fragmented" in faults)):
        torch.empty(free // 20 + size * 2**22, dtype=torch.uint8, device=device)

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
    time.sleep(0.03 * ("slow_rank" in faults and rank == 1))
    time.sleep(0.0005 * step * ("slowing" in faults) + 0.25 * ("pauses" in faults and step % 15 == 0))
    if "leak" in faults or ("cache" in faults and step < 15):
        kept.append(torch.ones(10**6 * (1 if on_gpu else 2), device=device))
    model.zero_grad()
    loss.backward()
    if optimizer:
        optimizer.step()
    elapsed_s = time.monotonic() - started if step > 3 else 0
    if step >= 70 and ("RANK" in os.environ or elapsed_s > seconds * (1 + 2 * ("leak" in faults))):
        break
