"""The kinds of error that end a run, and how gputui's code in a training process treats an exception."""

from __future__ import annotations

import traceback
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


def reraise_if_the_scripts(error: BaseException) -> None:
    """Raises an error from one of the script's signal handlers, which run inside whatever they interrupt.

    A handler is told apart by its argument, the very frame that it was called from.
    """
    walked = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in zip(walked, walked[1:]):
        for value in list(frame.f_locals.values()):
            if value is interrupted or (type(value) is tuple and any(item is interrupted for item in value)):
                raise error


def one_line(error: BaseException) -> str:
    """The error's class and the first line of its message."""
    first = next((line for line in str(error).splitlines() if line.strip()), "").strip()
    first = first.encode(errors="replace").decode()
    return f"{type(error).__name__}: {first}"[:MAX_MESSAGE_CHARS].rstrip(": ")
