"""Taking the metrics that a script gives to a library."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping
from typing import Any, cast

import torch

from gputui.probe import output
from gputui.probe.failure import is_from_a_signal_handler
from gputui.probe.steps import tensors
from gputui.probe.watcher import watcher
from gputui.protocol.limits import Limit
from gputui.protocol.reporters import Reporter

_DEEPEST = 20
"""A mapping may hold itself."""
_MOST_EARLY = 10_000


def take(reporter: Reporter, values: Any, prefix: str = "", depth: int = 0) -> None:
    """Takes the numbers in a mapping, and in those inside it. Call it through `patches.attempt`."""
    if output.is_passed_on() or watcher.capturing or not isinstance(values, Mapping):
        return
    if depth > _DEEPEST:
        watcher.outbox.drops.add(Limit.VALUES)
        return
    for key, value in list(values.items()):
        if isinstance(value, Mapping):
            take(reporter, value, f"{prefix}{key}/", depth + 1)
        elif _is_one_number(value) and watcher.outbox.names.admits(name := f"{prefix}{key}"):
            try:
                _take_one(reporter, name, value)
            except (TypeError, ValueError, RuntimeError, OverflowError) as error:  # Such as a complex one.
                if is_from_a_signal_handler(error):
                    raise


def _is_one_number(value: Any) -> bool:
    """As opposed to an image, a table or a histogram."""
    if isinstance(value, torch.Tensor):
        return tensors.is_real(value) and value.numel() == 1
    return isinstance(value, numbers.Real) or (getattr(value, "size", None) == 1 and hasattr(value, "dtype"))


def _take_one(reporter: Reporter, name: str, value: Any) -> None:
    deliver = functools.partial(watcher.outbox.add_value, reporter, name, watcher.logging_step())
    if not isinstance(value, torch.Tensor):
        deliver(float(value if isinstance(value, numbers.Real) else value.item()))
    elif value.is_cpu:
        deliver(cast("float", tensors.keep_logged(value, None)))
    elif watcher.tracker and watcher.gpu:
        watcher.tracker.clock.read_later(tensors.keep_logged(value, watcher.gpu), deliver)
    elif len(watcher.unread_early) < _MOST_EARLY:
        watcher.unread_early.append((tensors.keep_logged(value, value.device), deliver))
    else:
        watcher.outbox.drops.add(Limit.VALUES)
