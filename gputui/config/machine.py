"""What this machine has, as far as can be told without torch."""

import os
from contextlib import suppress
from pathlib import Path

from gputui.config.model import Config
from gputui.units import GB

_RANK_RAM_GB = 0.5
# By PCI vendor and class. AMD's display chips are left out, as most cannot run torch.
_GPU_CLASSES = {
    "0x10de": ("an NVIDIA GPU", ("0x0300", "0x0302")),
    "0x1002": ("an AMD GPU", ("0x1200",)),
}


def installed_gpu(pci: Path = Path("/sys/bus/pci/devices")) -> str | None:
    """Names a GPU that the machine has, whether or not its driver works."""
    with suppress(Exception):  # NVML fails in many ways, and the PCI bus is the second opinion.
        import pynvml

        pynvml.nvmlInit()
        if pynvml.nvmlDeviceGetCount():
            return "an NVIDIA GPU"
    for device in pci.glob("*"):
        with suppress(OSError):
            name, classes = _GPU_CLASSES.get((device / "vendor").read_text().strip(), ("", ()))
            if (device / "class").read_text().startswith(classes):
                return name
    return None


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ram_bytes() -> int:
    """The machine's RAM, or the container's limit if that is lower."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    return total


def most_ranks() -> int:
    """Each rank holds its own torch, and past a few to a core they only wait for each other."""
    return max(min(4 * cores(), int(ram_bytes() / GB / _RANK_RAM_GB)), 1)


def ram_warning(config: Config) -> str | None:
    """For a run on the CPU: a sentence, if the preset needs more RAM than is free."""
    needed_gb = config.on_cpu.ram_gb if config.on_cpu else None
    if needed_gb is None:
        return None
    import psutil

    free_gb = min(psutil.virtual_memory().available, ram_bytes()) / GB
    if free_gb >= needed_gb:
        return None
    return (
        f"On a CPU this needs about {needed_gb:g} GB of RAM and only {free_gb:.1f} GB is free, "
        "so the system may end it."
    )


def is_apple_silicon() -> bool:
    return (os.uname().sysname, os.uname().machine) == ("Darwin", "arm64")
