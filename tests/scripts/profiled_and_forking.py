"""profiled_and_forking.py WAIT: runs its own profiler after so many steps, or forks a worker if that is 0."""

import sys

import torch
from torch.profiler import profile, schedule
from torch.utils.data import DataLoader

wait, weight = int(sys.argv[1]), torch.ones(1, requires_grad=True)


def is_recording(_):
    """In the worker: whether Python's hook is set, and whether operators leave memory behind."""
    import psutil

    before = psutil.Process().memory_info().rss
    for _ in range(100_000):
        weight.data.add(1)
    return sys.getprofile() is not None or psutil.Process().memory_info().rss - before > 15e6


def report(profiler):
    print("own operators:", sum(event.name == "aten::sum" for event in profiler.events()))


if wait:
    with profile(schedule=schedule(wait=wait, warmup=1, active=3, repeat=1), on_trace_ready=report) as own:
        for _ in range(14):
            weight.sum().backward()
            own.step()
else:
    for step in range(1, 12):
        weight.sum().backward()
        if step == 7:
            print("worker records:", *DataLoader([0], num_workers=1, collate_fn=is_recording))
