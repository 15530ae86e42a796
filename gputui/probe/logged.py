"""Taking the metrics that a script gives to a library."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any, cast

import torch

from gputui.probe import output
from gputui.probe.failure import is_from_a_signal_handler
from gputui.probe.steps import tensors
from gputui.probe.watcher import watcher
from gputui.protocol.reporters import Reporter

_MOST_NAMES = 500
_LONGEST_NAME = 100
_MOST_EARLY = 1_000
_names: set[tuple[Reporter, str]] = set()


def take(reporter: Reporter, values: Any, prefix: str = "") -> None:
    """Takes the numbers in a mapping, and in those inside it. Call it through `patches.attempt`."""
    if output.is_passed_on() or watcher.capturing or not isinstance(values, Mapping):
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
