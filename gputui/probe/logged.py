"""Taking the metrics that a script gives to a library, and the text that it prints."""

from __future__ import annotations

import io
import numbers
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from threading import get_ident
from typing import Any, cast

import torch

from gputui.probe import patches
from gputui.probe.failure import is_from_a_signal_handler
from gputui.probe.steps import tensors
from gputui.probe.watcher import watcher
from gputui.protocol.reporters import Reporter

_MOST_NAMES = 500
_LONGEST_NAME = 100
_MOST_EARLY = 1_000
_LONGEST_WRITE = 100_000
_is_traced = torch.compiler.is_dynamo_compiling
_passing_on: set[int] = set()
"""The threads in which a library is handing its metrics on to others, or printing them."""
_names: set[tuple[Reporter, str]] = set()


@contextmanager
def passing_on() -> Iterator[None]:
    """What is logged or printed inside has been taken already."""
    thread = get_ident()
    is_outermost = thread not in _passing_on
    _passing_on.add(thread)
    try:
        yield
    finally:
        if is_outermost:
            _passing_on.discard(thread)


def take(reporter: Reporter, values: Any, prefix: str = "") -> None:
    """Takes the numbers in a mapping, and in those inside it. Call it through `patches.attempt`."""
    if get_ident() in _passing_on or watcher.capturing or not isinstance(values, Mapping):
        return
    for key, value in list(values.items()):
        name = f"{prefix}{key}"[:_LONGEST_NAME]
        if isinstance(value, Mapping) and prefix.count("/") < 3:
            take(reporter, value, f"{name}/")
        elif (reporter, name) in _names or len(_names) < _MOST_NAMES:
            try:
                _take_one(reporter, name, value)
            except (
                TypeError,
                ValueError,
                RuntimeError,
                OverflowError,
            ) as error:  # An image, a table, a histogram.
                if is_from_a_signal_handler(error):
                    raise


def _take_one(reporter: Reporter, name: str, value: Any) -> None:
    outbox, step = watcher.outbox, watcher.logging_step()

    def deliver(number: float) -> None:
        outbox.values.append((reporter, name, step, number))

    if not isinstance(value, torch.Tensor):
        is_an_array_of_one = getattr(value, "size", None) == 1 and hasattr(value, "dtype")
        if not (isinstance(value, numbers.Real) or is_an_array_of_one):
            return
        deliver(float(value.item() if is_an_array_of_one else value))
    elif not tensors.is_real(value):
        return
    elif value.is_cpu:
        deliver(cast("float", tensors.keep_logged(value, None)))
    elif watcher.tracker and watcher.gpu:
        watcher.tracker.clock.read_later(tensors.keep_logged(value, watcher.gpu), deliver)
    elif len(watcher.unread_early) < _MOST_EARLY:
        watcher.unread_early.append((tensors.keep_logged(value, value.device), deliver))
    _names.add((reporter, name))


def watch_output() -> None:
    """Notes each write to stdout and stderr with its step, which the output's file cannot tell."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            if type(stream) is io.TextIOWrapper and "write" not in vars(stream) and stream.fileno() in (1, 2):
                patches.wrap(stream, "write", partial(_write, stream.fileno()))


def _write(descriptor: int, original: Any) -> Any:
    is_finalizing = sys.is_finalizing  # By then this module's names may be gone.

    def write(text: str, /) -> Any:
        count = original(text)
        if not (is_finalizing() or _is_traced() or watcher.off or get_ident() in _passing_on):
            watcher.outbox.writes.append((descriptor, _logging_step(), text[:_LONGEST_WRITE]))
        return count

    return write


@partial(patches.never_compiled, with_callees=True)
def _logging_step() -> int:
    return watcher.logging_step()
