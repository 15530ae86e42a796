"""The kinds of error that end a run."""

from __future__ import annotations

from typing import Literal

from gputui.protocol.frames import Frame

CauseKind = Literal["nan", "oom", "exception", "signal", "stall", "no_gpu", "model"]

MAX_MESSAGE_CHARS = 400
MAX_STACK_CHARS = 20_000

NOT_ERRORS = ("Empty", "StopIteration", "GeneratorExit", "SystemExit")
"""These only steer a loop. Where one begins a chain of exceptions, it is not the cause."""


def with_place(message: str, frame: Frame | None) -> str:
    """A failure's message, followed by the user's line if that is known."""
    return f"{message} ({frame})" if frame else message
