"""The card check's test of the links between its ranks."""

import statistics
import time

import torch
import torch.distributed as dist

from gputui.protocol.facts import Facts

_MOST_MB = {"nccl": 256, "gloo": 16}
_TRIES = 5
_PERIOD = 251
"""The values are small whole numbers, whose sums fp32 holds exactly, in any order."""


@torch.inference_mode(False)  # gloo writes the sums on a thread of its own, which is not in that mode.
def measure(device: torch.device, most_mb: int) -> Facts:
    """Sums a buffer over all ranks several times. Every rank must call it."""
    size_mb, ranks = min(most_mb, _MOST_MB[dist.get_backend()]), dist.get_world_size()
    pattern = (torch.arange(size_mb * 10**6 // 4, device=device, dtype=torch.int32) % _PERIOD + 1).float()
    expected = pattern * (ranks * (ranks + 1) // 2)
    synchronize = torch.get_device_module(device).synchronize
    times_s, wrong = [], 0
    for _ in range(1 + _TRIES):
        values = pattern * (dist.get_rank() + 1)
        dist.barrier()
        synchronize()
        started = time.perf_counter()
        dist.all_reduce(values)
        synchronize()
        times_s.append(time.perf_counter() - started)
        wrong += int((values != expected).sum())
    time_s = statistics.median(times_s[1:])  # The first one sets up the connections.
    return Facts(all_reduce_mb=size_mb, all_reduce_ms=1000 * time_s, all_reduce_wrong=wrong)
