"""What `gputui.log` and `gputui.step` do under gputui."""

from __future__ import annotations

from typing import Any

from gputui.probe.watcher import guarded, watcher
from gputui.protocol.logged import SeriesName, optimizer_loss, prefixed, stored_name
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
            scalars.append((_column_for(name), watcher.scalar(value)))
        except (TypeError, ValueError, RuntimeError):
            if name not in _refused:
                _refused.add(name)
                words = f"gputui.log was given something that is not one number for '{name}'."
                watcher.notice(Topic.BAD_LOGGED_VALUE, words)
    if tracker := watcher.tracker:
        tracker.clock.annotate(tracker.logging_step, scalars)
    else:
        watcher.logged_early.update(scalars)


@guarded
def step(loss: Any) -> None:
    if watcher.capturing:
        return
    tracker = watcher.tracker or watcher.start(_device_of(loss))
    is_first_call, watcher.manual = not watcher.manual, True
    if tracker is None or (is_first_call and tracker.has_stepped and not tracker.backward_passes):
        return  # The hooks have just ended this very step.
    if loss is not None:
        tracker.replace_losses([watcher.scalar(loss)])
    tracker.end_update(0, alone=True)


def _column_for(name: str) -> SeriesName:
    """With several optimizers, loss_1 and loss_2 are the probe's too."""
    count = watcher.optimizer_count
    if count > 1 and any(name == optimizer_loss(number + 1) for number in range(count)):
        return prefixed(name)
    return stored_name(name, Source.PROBE)


def _device_of(value: Any) -> Any:
    return value.device if hasattr(value, "is_cpu") else None
