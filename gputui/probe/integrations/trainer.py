"""Hugging Face's Trainer: its log, its length, and when it evaluates and saves."""

from __future__ import annotations

import re
from types import ModuleType
from typing import Any

from gputui.probe import logged, output
from gputui.probe.patches import attempt, time_as, wrap
from gputui.probe.watcher import watcher
from gputui.protocol.reporters import ProgressSource, Reporter
from gputui.protocol.series import Phase

_BOOKKEEPING = re.compile(r"epoch|step|total_flos|.*_(runtime|per_second|preparation_time)")


def hook(module: ModuleType) -> None:
    wrap(module.CallbackHandler, "on_log", _on_log)
    wrap(module.CallbackHandler, "on_epoch_begin", _on_epoch_begin)
    time_as(Phase.EVALUATION, module.Trainer, "evaluate", "predict")
    time_as(Phase.CHECKPOINT, module.Trainer, "_save_checkpoint", "save_model")


def _on_log(original: Any) -> Any:
    def on_log(self: Any, args: Any, state: Any, control: Any, logs: Any, **options: Any) -> Any:
        attempt(_take, logs)
        with output.passing_on():
            return original(self, args, state, control, logs, **options)

    return on_log


def _take(logs: dict[str, Any]) -> None:
    logged.take(
        Reporter.TRAINER, {name: logs[name] for name in logs if not _BOOKKEEPING.fullmatch(str(name))}
    )


def _on_epoch_begin(original: Any) -> Any:
    def on_epoch_begin(self: Any, args: Any, state: Any, *arguments: Any, **options: Any) -> Any:
        attempt(_say_length, state)
        return original(self, args, state, *arguments, **options)

    return on_epoch_begin


def _say_length(state: Any) -> None:
    made, epochs = watcher.steps_made, int(state.num_train_epochs)
    if not made:
        watcher.outbox.say(ProgressSource.TRAINER, steps_before=int(state.global_step))
    has_epochs = epochs < 2**31  # A dataset with no length gets endless ones.
    watcher.outbox.say(
        ProgressSource.TRAINER,
        total_steps=max(made + int(state.max_steps) - int(state.global_step), 0),
        total_epochs=epochs if has_epochs else None,
        epoch=int((state.epoch or 0) + 1e-6) + 1 if has_epochs else None,
    )
