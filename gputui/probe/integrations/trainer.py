"""Hugging Face's Trainer: its log, its length, and when it evaluates and saves."""

from __future__ import annotations

import re
from functools import partial
from types import ModuleType

from gputui.probe.integrations.base import Probe
from gputui.protocol.reporters import ProgressSource, Reporter
from gputui.protocol.series import Phase
from gputui.torch_tools.patching import HookedCall

_BOOKKEEPING = re.compile(r"epoch|step|total_flos|.*_(runtime|per_second|preparation_time)")


def hook(probe: Probe, module: ModuleType) -> None:
    probe.mute(module.CallbackHandler, "on_log")
    probe.patches.listen(module.CallbackHandler, "on_log", before=partial(_take, probe))
    probe.patches.listen(module.CallbackHandler, "on_epoch_begin", before=partial(_say_length, probe))
    probe.time_as(Phase.EVALUATION, module.Trainer, "evaluate", "predict")
    probe.time_as(Phase.CHECKPOINT, module.Trainer, "_save_checkpoint", "save_model")


def _take(probe: Probe, call: HookedCall) -> None:
    logs = call.argument(4, "logs")
    probe.take(Reporter.TRAINER, {name: logs[name] for name in logs if not _BOOKKEEPING.fullmatch(str(name))})


def _say_length(probe: Probe, call: HookedCall) -> None:
    state, outbox = call.argument(2, "state"), probe.recording.outbox
    made, epochs = probe.recording.steps_made, int(state.num_train_epochs)
    if not made:
        outbox.say(ProgressSource.TRAINER, steps_before=int(state.global_step))
    has_epochs = epochs < 2**31  # A dataset with no length gets endless ones.
    outbox.say(
        ProgressSource.TRAINER,
        total_steps=max(made + int(state.max_steps) - int(state.global_step), 0),
        total_epochs=epochs if has_epochs else None,
        epoch=int((state.epoch or 0) + 1e-6) + 1 if has_epochs else None,
    )
