"""What the recorder can ask of a training process."""

from __future__ import annotations

from typing import Literal, TypedDict, get_args

REQUESTS_FILE = "requests"
"""The recorder adds a line to this file, beside the pipe, for each request."""

STACK = "stack"
"""Asks where the main thread is. Any other request is the name of a profiler."""

ProfileKind = Literal["torch", "python", "nvtx"]
PROFILE_KINDS: tuple[ProfileKind, ...] = get_args(ProfileKind)


class ProfileOptions(TypedDict):
    """The `profile.*` settings of a run, where the files go, and how many steps the run is expected to have."""

    kind: ProfileKind | None
    wait: int
    warmup: int
    active: int
    at_end: bool
    operators: bool
    folder: str
    steps: int | None
