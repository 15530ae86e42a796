"""Limits that the host's cores and RAM put on a preset."""

import os

from gputui.protocol.resources import cores, ram_bytes, spare_ram_bytes
from gputui.units import GB

_RANK_RAM_GB = 0.5


def most_ranks() -> int:
    """How many ranks the machine can start. Each holds its own torch, and needs a share of a core."""
    return max(min(4 * cores(), int(ram_bytes() / GB / _RANK_RAM_GB)), 1)


def ram_warning(needed_gb: float | None) -> str | None:
    """A sentence, if a run on the CPU needs more RAM than is free."""
    if needed_gb is None:
        return None
    free_gb = spare_ram_bytes() / GB
    if free_gb >= needed_gb:
        return None
    return (
        f"On a CPU this needs about {needed_gb:g} GB of RAM and only {free_gb:.1f} GB is free, "
        "so the system may end it."
    )


def is_apple_silicon() -> bool:
    return (os.uname().sysname, os.uname().machine) == ("Darwin", "arm64")
