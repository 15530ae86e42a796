"""What a session needs from a profiler."""

from __future__ import annotations

import os
from typing import Any


class Unavailable(Exception):
    """Its message completes "There is no profile: "."""


class Tool:
    kind = ""
    shortest_s = 0.0

    def __init__(self, device: Any, options: dict[str, Any]) -> None:
        self._on_cuda = device is not None and device.type == "cuda"
        self._folder: str = options["folder"]

    def prepare(self) -> None:
        """Before the warm-up steps."""

    def record(self, step: int) -> None:
        """Before the first active step."""

    def next_step(self, step: int) -> None:
        """Before each later one."""

    def begin(self, phase: str) -> None:
        """A phase of the step begins. With no name, the last one has only ended."""

    def stop(self) -> None:
        """Leaves the process as it was. It may be called twice."""

    def finish(self, first_step: int, steps: int) -> dict[str, Any]:
        """Stops, writes its files, and gives fields of a `profile` record."""
        self.stop()
        return {}

    def _path(self, name: str) -> str:
        os.makedirs(self._folder, exist_ok=True)
        return os.path.join(self._folder, name)
