"""An exception as a `failure` record."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Callable
from typing import Any

_MAX_MESSAGE_CHARS = 400
_MAX_STACK_CHARS = 20_000
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|CUBLAS_STATUS_ALLOC_FAILED", re.IGNORECASE
)
_SIZE = r"([\d.]+) ?(bytes|[KMGT]iB)"
_BYTES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def describe(error: BaseException, own: Callable[[str], bool]) -> dict[str, Any]:
    """`own` tells the user's files from those of libraries. The message names the user's innermost line."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if own(frame.filename)]
    where = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    stack = "".join(traceback.format_exception(type(error), error, error.__traceback__))[-_MAX_STACK_CHARS:]
    if is_out_of_memory(error):
        return {"kind": "oom", "message": _memory_message(str(error)) + where, "stack": stack}
    return {"kind": "exception", "message": one_line(error) + where, "stack": stack}


def is_users(file: str) -> bool:
    return not re.search(r"-packages/|/lib/python\d|/gputui/probe/|^<", file)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None
    )


def one_line(error: BaseException) -> str:
    first = next((line for line in str(error).splitlines() if line.strip()), "").strip()
    first = first.encode(errors="replace").decode()
    return f"{type(error).__name__}: {first}"[:_MAX_MESSAGE_CHARS].rstrip(": ")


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
