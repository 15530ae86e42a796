"""wandb.log, in any mode."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from gputui.probe import logged
from gputui.probe.patches import attempt, wrap
from gputui.protocol.reporters import Reporter


def hook(module: ModuleType) -> None:
    wrap(module.Run, "log", _log)


def hook_disabled(module: ModuleType) -> None:
    wrap(module.NoopRun, "log", _log)


def _log(original: Any) -> Any:
    def log(self: Any, *arguments: Any, **options: Any) -> Any:
        attempt(logged.take, Reporter.WANDB, arguments[0] if arguments else options.get("data"))
        return original(self, *arguments, **options)

    return log
