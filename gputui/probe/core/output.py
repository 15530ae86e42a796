"""Noting each write to stdout and stderr with its step, which the output's file cannot tell."""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import get_ident

from gputui.probe.core.recording import Recording

_passing_on: set[int] = set()
"""The threads in which a library is handing its metrics on to others, or printing them."""

Write = Callable[[str], int]
Wrap = Callable[[object, str, Callable[[Write], Write]], None]


@contextmanager
def passing_on() -> Iterator[None]:
    """What is logged or printed inside is not taken: it has been already, or is not the job's own."""
    thread, is_outermost = get_ident(), not is_passed_on()
    _passing_on.add(thread)
    try:
        yield
    finally:
        if is_outermost:
            _passing_on.discard(thread)


def is_passed_on() -> bool:
    return get_ident() in _passing_on


def _replace(owner: object, name: str, make: Callable[[Write], Write]) -> None:
    setattr(owner, name, make(getattr(owner, name)))


def watch(
    recording: Recording,
    wrap: Wrap = _replace,
    is_traced: Callable[[], bool] = lambda: False,
    after: Callable[[str], None] = lambda text: None,
) -> None:
    """The streams stay the objects that they are. The defaults are for a script that has no torch."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            if type(stream) is io.TextIOWrapper and "write" not in vars(stream) and stream.fileno() in (1, 2):
                wrap(stream, "write", functools.partial(_write, recording, stream.fileno(), is_traced, after))


def _write(
    recording: Recording,
    descriptor: int,
    is_traced: Callable[[], bool],
    after: Callable[[str], None],
    original: Write,
) -> Write:
    is_finalizing = sys.is_finalizing  # By then this module's names may be gone.

    def write(text: str, /) -> int:
        count = original(text)
        if not (is_finalizing() or is_traced()):
            note(recording, descriptor, text)
            after(text)
        return count

    return write


def note(recording: Recording, descriptor: int, text: str) -> None:
    if not (recording.off or get_ident() in _passing_on):
        recording.outbox.add_write(descriptor, recording.logging_step(), text)
