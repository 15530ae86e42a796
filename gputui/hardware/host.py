"""The host's cores and RAM."""

import os
from contextlib import suppress
from pathlib import Path

from gputui.units import GB

_RANK_RAM_GB = 0.5
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""For versions 2 and 1 of cgroups: the limit's file, the usage's, and the cache that would give way."""


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ram_bytes() -> int:
    """The machine's RAM, or the container's limit if that is lower."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    return total


def most_ranks() -> int:
    """How many ranks the machine can start. Each holds its own torch, and needs a share of a core."""
    return max(min(4 * cores(), int(ram_bytes() / GB / _RANK_RAM_GB)), 1)


def available_bytes() -> int:
    """The RAM that a process could still take, with the page cache that would give way."""
    import psutil

    return min(int(psutil.virtual_memory().available), ram_bytes())


def spare_bytes(cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """`available_bytes`, or less where a container or a scheduler's job is close to its own limit."""
    spare = available_bytes()
    with suppress(OSError):
        for line in own.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if files := _CGROUP_FILES.get(controllers):
                group = Path(name.lstrip("/"))
                folders = (cgroups / controllers / one for one in (group, *group.parents))
                spare = min(spare, *(_room_in(folder, *files, otherwise=spare) for folder in folders))
    return spare


def _room_in(folder: Path, limit: str, usage: str, cache: str, *, otherwise: int) -> int:
    try:
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        used = int((folder / usage).read_text()) - int(statistics.get(cache, 0))
        return int((folder / limit).read_text()) - used
    except (OSError, ValueError):  # It has no limit.
        return otherwise


def ram_warning(needed_gb: float | None) -> str | None:
    """A sentence, if a run on the CPU needs more RAM than is free."""
    if needed_gb is None:
        return None
    free_gb = available_bytes() / GB
    if free_gb >= needed_gb:
        return None
    return (
        f"On a CPU this needs about {needed_gb:g} GB of RAM and only {free_gb:.1f} GB is free, "
        "so the system may end it."
    )


def is_apple_silicon() -> bool:
    return (os.uname().sysname, os.uname().machine) == ("Darwin", "arm64")
