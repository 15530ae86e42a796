"""An exception as a `failure` record."""

from __future__ import annotations

import re
import traceback
from typing import TYPE_CHECKING, NamedTuple

from gputui.protocol import frames
from gputui.protocol.failures import (
    MAX_STACK_CHARS,
    NOT_ERRORS,
    CauseKind,
    one_line,
    with_place,
)

if TYPE_CHECKING:
    from gputui.protocol.deaths import Death

_SIZE = r"([\d.]+) ?(bytes|[KMGT]iB)"
_BYTES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


class Description(NamedTuple):
    kind: CauseKind
    message: str
    stack: str | None = None
    death: str | None = None
    """The name of its row in gputui.protocol.deaths."""


def describe(error: BaseException) -> Description:
    """The kind of an error, its stack, and a message that names the user's innermost line.

    Of a chain of exceptions, it describes the one that lies nearest to the root.
    """
    from gputui.protocol import deaths

    chain = _chain(error)
    if any(
        _row_of(link) is deaths.LOST_WORKER for link in chain
    ):  # The errors on its queue say nothing more.
        chain = [link for link in chain if not deaths.is_vague(_row_of(link))]
    first = min(chain, key=lambda link: deaths.depth_of(_row_of(link)))
    death, place = _row_of(first), _place(first) or _place(error)
    stack = "".join(traceback.format_exception(type(error), error, error.__traceback__))[-MAX_STACK_CHARS:]
    if death and death.kind == "oom":
        return Description("oom", with_place(_memory_message(str(first)), place), stack, death.name)
    message = with_place(one_line(first), place)
    if first is not error and deaths.depth_of(_row_of(error)) is deaths.Depth.ORDINARY:
        message += f", which led to {with_place(one_line(error), _place(error))}"
    return Description(death.kind if death else "exception", message, stack, death and death.name)


def _chain(error: BaseException) -> list[BaseException]:
    """The exceptions that Python prints for this one, in order, but for those that only steer a loop."""
    chain = [error]
    while earlier := chain[0].__cause__ or (None if chain[0].__suppress_context__ else chain[0].__context__):
        if any(earlier is link for link in chain):
            break
        chain.insert(0, earlier)
    return [link for link in chain if link is error or type(link).__name__ not in NOT_ERRORS]


def _row_of(error: BaseException) -> Death | None:
    from gputui.protocol import deaths  # Late, as compiling its patterns takes a while.

    death = deaths.in_an_error(f"{type(error).__name__}: {error}"[:MAX_STACK_CHARS])
    files = " ".join(frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return deaths.LOST_WORKER if deaths.is_vague(death) and deaths.is_a_lost_batch(files) else death


def _place(error: BaseException) -> frames.Frame | None:
    """An error from a DataLoader's worker has its own frames in its message."""
    walked = [
        frames.Frame(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)
    ]
    return frames.innermost_users([*walked, *frames.in_text(str(error))])


def is_out_of_memory(error: BaseException) -> bool:
    death = _row_of(error)
    return death is not None and death.kind == "oom"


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
