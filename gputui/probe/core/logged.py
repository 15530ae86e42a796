"""Taking the metrics that a script gives to a library."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping
from typing import Any, cast

import torch

from gputui.probe.core import output
from gputui.probe.core.recording import Recording
from gputui.probe.core.steps import scalars
from gputui.probe.core.steps.readout import Scaled
from gputui.protocol.failures import reraise_if_the_scripts
from gputui.protocol.limits import Limit
from gputui.protocol.reporters import Reporter
from gputui.torch_tools import tensors

_DEEPEST = 20
"""A mapping may hold itself."""
_MOST_EARLY = 10_000


def take(recording: Recording, reporter: Reporter, values: object, prefix: str = "", depth: int = 0) -> None:
    """Takes the numbers in a mapping, and in those inside it."""
    if output.is_passed_on() or recording.capture or not isinstance(values, Mapping):
        return
    if depth > _DEEPEST:
        recording.outbox.drops.add(Limit.VALUES)
        return
    for key, value in list(values.items()):
        if isinstance(value, Mapping):
            take(recording, reporter, value, f"{prefix}{key}/", depth + 1)
        elif _is_one_number(value) and recording.outbox.names.admits(name := f"{prefix}{key}"):
            try:
                _take_one(recording, reporter, name, value)
            except (TypeError, ValueError, RuntimeError, OverflowError) as error:  # Such as a complex one.
                reraise_if_the_scripts(error)


def _is_one_number(value: Any) -> bool:
    """As opposed to an image, a table or a histogram."""
    if isinstance(value, torch.Tensor):
        return tensors.is_real(value) and value.numel() == 1
    return isinstance(value, numbers.Real) or (getattr(value, "size", None) == 1 and hasattr(value, "dtype"))


def _take_one(recording: Recording, reporter: Reporter, name: str, value: Any) -> None:
    deliver = functools.partial(recording.outbox.add_value, reporter, name, recording.logging_step())
    if not isinstance(value, torch.Tensor):
        deliver(float(value if isinstance(value, numbers.Real) else value.item()))
    elif value.is_cpu:
        deliver(cast("float", scalars.keep_logged(value, None)))
    elif recording.tracker and recording.gpu:
        recording.tracker.clock.read_later(scalars.keep_logged(value, recording.gpu), deliver)
    elif len(recording.unread_early) < _MOST_EARLY:
        recording.unread_early.append((cast("Scaled", scalars.keep_logged(value, value.device)), deliver))
    else:
        recording.outbox.drops.add(Limit.VALUES)
