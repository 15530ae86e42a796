"""wandb.log, in any mode."""

from __future__ import annotations

import sys
from types import ModuleType

from gputui.probe.integrations.base import Probe
from gputui.protocol.reporters import Reporter
from gputui.torch_tools.patching import HookedCall


def hook(probe: Probe, module: ModuleType) -> None:
    _listen_to_log(probe, module.Run, position=1)


def hook_disabled(probe: Probe, module: ModuleType) -> None:
    _listen_to_log(probe, module.NoopRun, position=1)


def hook_init(probe: Probe, module: ModuleType) -> None:
    """Versions that have no NoopRun put another function in the place of a disabled run's `log`."""

    def run_made(call: HookedCall) -> None:
        if "log" in vars(run := call.result):
            _listen_to_log(probe, run, position=0)
            vars(sys.modules["wandb"])["log"] = run.log

    probe.patches.listen(module, "init", after=run_made)


def _listen_to_log(probe: Probe, owner: object, position: int) -> None:
    def take(call: HookedCall) -> None:
        probe.take(Reporter.WANDB, call.argument(position, "data"))

    probe.patches.listen(owner, "log", before=take)
