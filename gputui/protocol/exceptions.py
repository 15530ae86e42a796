"""What gputui's code in a training process does with an exception that it has caught."""

from __future__ import annotations

import traceback

from gputui.protocol.failures import MAX_MESSAGE_CHARS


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
