"""Dynamo, behind torch.compile and torch.export. The probe gets out of its way before it traces anything."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from gputui.probe.patches import CAN_SKIP_CALLEES, loop, wrap
from gputui.probe.watcher import guarded


def hook_compile(module: ModuleType) -> None:
    wrap(module.OptimizeContext, "__init__", _starts)


def hook_tracing(module: ModuleType) -> None:
    wrap(module.OutputGraph, "__init__", _starts)


def _starts(original: Any) -> Any:
    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        loop.habits.compiles = True
        guarded(loop.dynamo_starts)(CAN_SKIP_CALLEES)
        original(self, *arguments, **options)

    return __init__
