"""What `gputui.log` and `gputui.step` do under gputui."""

from __future__ import annotations

import math
import sys
from typing import Any

from gputui.probe import output
from gputui.probe.failure import is_from_a_signal_handler
from gputui.probe.sender import overwrite
from gputui.probe.watcher import guarded, watcher
from gputui.protocol.facts import Facts
from gputui.protocol.logged import SeriesName, must_be_finite, optimizer_loss, prefixed, stored_name
from gputui.protocol.notices import Topic
from gputui.protocol.series import Source

_refused: set[str] = set()
"""The names whose values were not numbers. Each gets one notice."""


@guarded
def log(values: dict[str, Any]) -> None:
    if watcher.capturing:
        return
    scalars = []
    for name, value in values.items():
        try:
            scalars.append((_column_for(name), _kept(value)))
        except (TypeError, ValueError, RuntimeError) as error:
            if is_from_a_signal_handler(error):
                raise
            if name not in _refused:
                _refused.add(name)
                words = f"gputui.log was given something that is not one number for '{name}'."
                watcher.notice(Topic.BAD_LOGGED_VALUE, words)
    if tracker := watcher.tracker:
        tracker.clock.annotate(max(watcher.logging_step(), 1), scalars)
        return
    overwrite(watcher.logged_early, dict(scalars))
    for column, number in scalars:
        if must_be_finite(column) and not math.isfinite(number):
            watcher.report_non_finite(1, column, number)  # No step may ever come to carry it.


@guarded
def step(loss: Any) -> None:
    if watcher.capturing:
        return
    if not watcher.manual and "torch" not in sys.modules:  # Otherwise the hooks do this.
        output.watch()
    tracker = watcher.tracker or watcher.start(loss.device if _is_tensor(loss) else None)
    is_first_call, watcher.manual, watcher.shortcut = not watcher.manual, True, None
    if tracker is None:
        return
    watcher.watch_threads()
    given = [] if loss is None else [_kept(loss)]
    if is_first_call and given:
        watcher.facts(Facts(gives_its_loss=True))
    passes = watcher.passes.current()
    if is_first_call and tracker.has_stepped and not passes.is_mid_step:
        tracker.check_only(given)  # The hooks have just ended this very step.
        return
    backpropagated = watcher.passes.for_update().take()
    if given:
        tracker.check_only(backpropagated)
        tracker.losses_are_shares = False
    tracker.end_update(0, given or backpropagated, alone=True)


def _column_for(name: str) -> SeriesName:
    """With several optimizers, loss_1 and loss_2 are the probe's too."""
    count = watcher.optimizer_count
    if count > 1 and any(name == optimizer_loss(number + 1) for number in range(count)):
        return prefixed(name)
    return stored_name(name, Source.PROBE)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "is_cpu")


def _kept(value: Any) -> Any:
    """A value as a float or, on a GPU, as a copy there."""
    if not _is_tensor(value):
        return float(value)
    from gputui.probe.steps import tensors

    return tensors.keep_logged(value, watcher.gpu)
