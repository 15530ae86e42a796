"""The cores, RAM and shared memory that this job may use, which can be far less than the machine has.

Docker, Kubernetes and Slurm limit a job through cgroups, of version 1 or 2, at any level above its own.
"""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUPS, OWN_CGROUPS, SHARED_MEMORY = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"), Path("/dev/shm")
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
"""A limit, the usage that counts against it, and the statistic of the page cache that would give way."""


def cores() -> int:
    allowed = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # It has no limit.
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                allowed += [max(round(quota / period), 1)] if quota > 0 else []
    return min(allowed)


def ram_bytes() -> int:
    machines = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([machines, *(limit for limit, _ in _memory_limits())])


def spare_ram_bytes() -> int:
    """What the job could still take, with the page cache that would give way."""
    spare = [ram_bytes(), *(max(limit - used, 0) for limit, used in _memory_limits())]
    with suppress(OSError, KeyError):
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        spare.append(1024 * int(fields["MemAvailable:"]))
    return min(spare)


def spare_shared_memory_bytes() -> float:
    """DataLoader workers pass their batches through it. Docker gives a container 64 MB unless asked."""
    try:
        return shutil.disk_usage(SHARED_MEMORY).free
    except OSError:  # This system keeps it in ordinary memory.
        return math.inf


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and how much of it is used."""
    for folder in _cgroups("memory"):
        for limit_file, usage_file, cache in _MEMORY_FILES:
            try:
                limit, used = int((folder / limit_file).read_text()), 0
            except (OSError, ValueError):  # It has no limit.
                continue
            with suppress(OSError, ValueError):
                used = int((folder / usage_file).read_text())
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used -= int(statistics.get(cache, 0))
            yield limit, used


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and of all above it. In a container only the topmost may exist."""
    folders = []
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group, top = Path(name.lstrip("/")), CGROUPS / (controllers and controller)
                folders += [top / level for level in (group, *group.parents)]
    return folders
