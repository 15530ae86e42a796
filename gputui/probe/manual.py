"""What `gputui.log` and `gputui.step` do under gputui."""

from __future__ import annotations

from typing import Any

from gputui.probe.watcher import guarded, watcher

_RESERVED = frozenset(
    (
        "loss",
        "time",
        "warmup",
        "profiled",
        "samples",
        "skipped",
        "lr",
        "step",
        "finite_grads",
        "alloc_retries",
    )
    + tuple(f"{part}_ms" for part in ("step", "data", "forward", "backward", "optimizer", "other"))
    + tuple(
        f"{kind}_gb" for kind in ("peak_mem", "allocated", "reserved", "device_tier", "host_tier", "moved")
    )
)
"""gputui's own series. A script's of the same name become `logged_NAME`."""
_refused: set[str] = set()


def _device_of(value: Any) -> Any:
    return value.device if hasattr(value, "is_cpu") else None


@guarded
def log(values: dict[str, Any]) -> None:
    if watcher.capturing:
        return
    rounds, scalars = watcher.rounds, []
    for name, value in values.items():
        try:
            scalars.append((f"logged_{name}" if name in _RESERVED else name, watcher.scalar(value)))
        except (TypeError, ValueError, RuntimeError):
            if name not in _refused:
                _refused.add(name)
                watcher.notice("log", f"gputui.log was given something that is not one number for '{name}'.")
    if rounds is None:
        watcher.early.update(scalars)
    else:
        rounds.clock.annotate(max(rounds.clock.steps + bool(rounds.backward_passes), 1), scalars)


@guarded
def step(loss: Any) -> None:
    if watcher.capturing:
        return
    rounds = watcher.rounds or watcher.start(_device_of(loss))
    first, watcher.manual = not watcher.manual, True
    if rounds is None or (first and rounds.has_stepped and not rounds.backward_passes):
        return  # The hooks have just ended this very step.
    if loss is not None:
        rounds.replace_losses([watcher.scalar(loss)])
    rounds.end_update(0, alone=True)
