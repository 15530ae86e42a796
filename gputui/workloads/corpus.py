"""Text that every machine has: the source of Python's standard library."""

import sysconfig
from pathlib import Path

import torch

from gputui.workloads.base import CannotRun


def source_bytes(at_least: int) -> torch.Tensor:
    folder = Path(sysconfig.get_path("stdlib"))
    text = bytearray().join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    if len(text) < at_least:
        raise CannotRun(
            "model", f"{folder} holds {len(text):,} bytes of source, and {at_least:,} are needed."
        )
    return torch.frombuffer(text, dtype=torch.uint8)
