"""Dynamo, behind torch.compile and torch.export. The probe gets out of its way before it traces anything."""

from __future__ import annotations

from types import ModuleType

from gputui.probe.integrations.base import Probe


def hook_compile(probe: Probe, module: ModuleType) -> None:
    _listen(probe, module.OptimizeContext)


def hook_tracing(probe: Probe, module: ModuleType) -> None:
    _listen(probe, module.OutputGraph)


def _listen(probe: Probe, owner: type) -> None:
    probe.patches.listen(
        owner, "__init__", before=lambda call: probe.loop.compiling_starts(), in_compiler=True
    )
