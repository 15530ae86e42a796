"""The kinds of error that end a run, and how an error's text shows its kind."""

from __future__ import annotations

import re
from typing import Literal

from gputui.protocol.frames import Frame

CauseKind = Literal["nan", "oom", "exception", "signal", "stall", "no_gpu", "model"]

MAX_MESSAGE_CHARS = 400
MAX_STACK_CHARS = 20_000

LAUNCHER_ERRORS = ("ChildFailedError", "CalledProcessError")
"""A launcher raises these after its child has failed, so they are never the cause."""

_OUT_OF_MEMORY = re.compile(
    r"out of memory|MemoryError|can't allocate memory|not enough memory"
    r"|CUBLAS_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED.*(alloc|memory|OOM)",
    re.IGNORECASE,
)
_LOST_A_PEER = re.compile(
    "|".join((r"gloo|NCCL|Dist\w*Error|Connection (closed|reset)|Broken pipe", *LAUNCHER_ERRORS)),
    re.IGNORECASE,
)


def says_out_of_memory(message: str) -> bool:
    return _OUT_OF_MEMORY.search(message) is not None


def says_a_peer_was_lost(message: str) -> bool:
    """Whether the error is one that the other ranks, or the launcher, get when one rank dies."""
    return _LOST_A_PEER.search(message) is not None


def with_place(message: str, frame: Frame | None) -> str:
    """A failure's message, followed by the user's line if that is known."""
    return f"{message} ({frame})" if frame else message
