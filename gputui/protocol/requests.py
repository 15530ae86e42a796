"""The requests that the recorder sends to a training process: a stack, a profile or an interrupt."""

from __future__ import annotations

from typing import Literal, TypedDict, get_args

REQUESTS_FILE = "requests"
"""The recorder adds a line to this file, beside the pipe, for each request."""

STACK = "stack"
"""Asks where the main thread is."""

ProfileKind = Literal["torch", "python", "nvtx", "nan", "memory"]
PROFILE_KINDS: tuple[ProfileKind, ...] = get_args(ProfileKind)
LIVE_PROFILE_KINDS: tuple[ProfileKind, ...] = ("torch", "python", "nvtx")
"""Each of these names is the request for that profiler."""
WHOLE_RUN_KINDS: tuple[ProfileKind, ...] = ("nan", "memory")
"""These wait for a fault that can come at any step, so they start with the process."""


def interrupt(process: int) -> str:
    """Asks one process to raise KeyboardInterrupt in its main thread, where SIGINT cannot make it."""
    return f"interrupt:{process}"


class ProfileOptions(TypedDict):
    """A run's `profile.*` settings, the folder for the files, and the steps that it is expected to have."""

    kind: ProfileKind | None
    wait: int
    warmup: int
    active: int
    at_end: bool
    operators: bool
    folder: str
    steps: int | None
