"""An exception as a `failure` record."""

from __future__ import annotations

import re
import traceback
from typing import NamedTuple

from gputui.protocol import frames
from gputui.protocol.failures import (
    MAX_MESSAGE_CHARS,
    MAX_STACK_CHARS,
    CauseKind,
    says_out_of_memory,
    with_place,
)

_SIZE = r"([\d.]+) ?(bytes|[KMGT]iB)"
_BYTES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


class Description(NamedTuple):
    kind: CauseKind
    message: str
    stack: str | None = None


def describe(error: BaseException) -> Description:
    """The kind of an error, its stack, and a message that names the user's innermost line."""
    walked = traceback.extract_tb(error.__traceback__)
    place = frames.innermost_users(frames.Frame(frame.filename, frame.lineno) for frame in walked)
    stack = "".join(traceback.format_exception(type(error), error, error.__traceback__))[-MAX_STACK_CHARS:]
    if is_out_of_memory(error):
        return Description("oom", with_place(_memory_message(str(error)), place), stack)
    return Description("exception", with_place(one_line(error), place), stack)


def is_from_a_signal_handler(error: BaseException) -> bool:
    """Whether the script raised it in a signal handler, which runs inside whatever code it interrupts.

    A handler is told apart by its argument, the very frame that it was called from.
    """
    walked = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in zip(walked, walked[1:]):
        for value in list(frame.f_locals.values()):
            if value is interrupted or (type(value) is tuple and any(item is interrupted for item in value)):
                return True
    return False


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and says_out_of_memory(str(error))
    )


def one_line(error: BaseException) -> str:
    """The error's class and the first line of its message."""
    first = next((line for line in str(error).splitlines() if line.strip()), "").strip()
    first = first.encode(errors="replace").decode()
    return f"{type(error).__name__}: {first}"[:MAX_MESSAGE_CHARS].rstrip(": ")


def _memory_message(text: str) -> str:
    parts = [
        words.format(size)
        for pattern, words in (
            (rf"[Tt]ried to allocate {_SIZE}", "asked for {}"),
            (rf"{_SIZE} is allocated by PyTorch", "while holding {}"),
            (rf"{_SIZE} is free", "with {} free"),
            (rf"total capacity of {_SIZE}", "of {}"),
            (rf"{_SIZE} allowed", "(this process may use {})"),
        )
        if (size := _size(pattern, text))
    ]
    return " ".join(["it", *parts]) if parts else "an allocation failed"


def _size(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    if not match:
        return None
    size_gb = float(match[1]) * _BYTES[match[2]] / 1e9
    return f"{size_gb:,.2f} GB" if size_gb >= 0.1 else f"{size_gb * 1000:.3g} MB"
