"""The files through which a watched process shows itself to its recorder. They lie beside the pipe.

Unlike a record, a file is there the moment that the call returns, even if the process is killed next.
"""

from __future__ import annotations

import os
from typing import NamedTuple

STARTUP_FOLDER = "probe/startup"
"""The folder of the package that goes on a watched command's PYTHONPATH."""
ARRIVED_FILE = f"{STARTUP_FOLDER}/sitecustomize.py"
"""A process maps this file when the probe arrives in it, so it shows in its memory map and its forks'."""

_OPEN = "open"


class OpenAccount(NamedTuple):
    """A process that trains, and has not yet said that it has sent everything. Its file is empty."""

    process: int
    rank: int
    attempt: int
    """How often torchrun had restarted the job when the process started."""
    began_ms: int
    """Unix time."""

    @property
    def file_name(self) -> str:
        return ".".join(map(str, [_OPEN, *self]))


def exit_file(process: int) -> str:
    """The name of the file in which a process that has trained leaves its exit code, as one byte."""
    return f"exit.{process}"


def open_accounts(folder: str) -> list[OpenAccount]:
    names = (name.split(".") for name in sorted(os.listdir(folder)))
    return [OpenAccount(*map(int, numbers)) for kind, *numbers in names if kind == _OPEN]
