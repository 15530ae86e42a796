"""The base class of the profilers. It imports no torch, since the profile of Python needs none."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from gputui.protocol.requests import ProfileKind, ProfileOptions

if TYPE_CHECKING:
    import torch

SCRIPTS_OWN = "the script is running a profiler of its own"


class Unavailable(Exception):
    """The profiler cannot run. The message completes "There is no profile: "."""


class Tool:
    kind: ProfileKind
    shortest_s = 0.0
    holds_torchs_profiler = False

    def __init__(self, device: torch.device | None, options: ProfileOptions) -> None:
        self._on_cuda = device is not None and device.type == "cuda"
        self._folder: str = options["folder"]

    def prepare(self) -> None:
        """Gets ready, before the warm-up steps."""

    def record(self, step: int) -> None:
        """Starts recording, before the first active step."""

    def next_step(self, step: int) -> None:
        """Notes that another active step begins."""

    def begin(self, phase: str) -> None:
        """Notes that a phase of the step begins. With no name, the last one has only ended."""

    def stop(self) -> None:
        """Leaves the process as it was. It may be called twice."""

    def after_fork(self) -> None:
        """Stops recording in a child, such as a DataLoader worker, which would go on until it ends."""

    def finish(self, first_step: int, steps: int) -> dict[str, Any]:
        """Stops, writes its files, and gives fields of a `profile` record."""
        self.stop()
        return {}

    def run_ends(self) -> None:
        """For one that covers the whole run: sends what is left. Another model may be trained next."""

    def _path(self, name: str) -> str:
        os.makedirs(self._folder, exist_ok=True)
        return os.path.join(self._folder, name)
