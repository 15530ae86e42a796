"""Lightning, under both its names: its logged metrics, its length, and when it evaluates and saves."""

from __future__ import annotations

import math
import sys
import weakref
from functools import partial
from types import ModuleType
from typing import Any

from gputui.probe.core import output
from gputui.probe.integrations.base import Probe
from gputui.protocol.reporters import ProgressSource, Reporter
from gputui.protocol.series import Phase
from gputui.torch_tools.patching import HookedCall

_taken: weakref.WeakKeyDictionary[Any, dict[tuple[str, bool], weakref.ref[Any]]] = weakref.WeakKeyDictionary()
"""For each trainer's connector, the tensor that each metric had last. A new value is a new tensor."""


def hook(probe: Probe, module: ModuleType) -> None:
    package, listen = module.__name__.removesuffix(".trainer.trainer"), probe.patches.listen
    listen(module._LoggerConnector, "on_batch_end", after=partial(_batch_ended, probe))
    for name in ("on_epoch_end", "update_eval_epoch_metrics"):
        listen(module._LoggerConnector, name, after=partial(_epoch_ended, probe))
    probe.mute(module._LoggerConnector, "log_metrics")
    fit_loop = sys.modules[f"{package}.loops.fit_loop"]._FitLoop
    listen(fit_loop, "on_advance_start", after=partial(_say_length, probe))
    probe.time_as(Phase.EVALUATION, sys.modules[f"{package}.loops.evaluation_loop"]._EvaluationLoop, "run")
    probe.time_as(Phase.CHECKPOINT, module.Trainer, "save_checkpoint")
    # The tuner's trials are undone afterwards, so their metrics and their length are not the job's.
    # They still count as steps, with their losses.
    callbacks = sys.modules[f"{package}.callbacks"]
    for finder, search in (("LearningRateFinder", "lr_find"), ("BatchSizeFinder", "scale_batch_size")):
        if hasattr(callbacks, finder):
            probe.mute(getattr(callbacks, finder), search)


def _batch_ended(probe: Probe, call: HookedCall) -> None:
    if call.instance.trainer.training:  # A validation's batches have no steps of their own.
        _take(probe, call.instance, on_step=True)


def _epoch_ended(probe: Probe, call: HookedCall) -> None:
    if not call.instance.trainer.sanity_checking:
        _take(probe, call.instance, on_step=False)


def _take(probe: Probe, connector: Any, *, on_step: bool) -> None:
    """Reads what Lightning has reduced already. Asking it to reduce would run a collective."""
    results, taken = connector.trainer._results, _taken.setdefault(connector, {})
    for key, metric in results.valid_items():
        value = metric._forward_cache if on_step else metric._computed
        is_logged = metric.meta.on_step if on_step else metric.meta.on_epoch
        last = taken.get((key, on_step))
        if is_logged and hasattr(value, "is_cpu") and not (last and last() is value):
            taken[key, on_step] = weakref.ref(value)
            name, forked_name = results._forked_name(metric, on_step)
            if name != "step":
                probe.take(Reporter.LIGHTNING, {forked_name if connector.trainer.training else name: value})


def _say_length(probe: Probe, call: HookedCall) -> None:
    if output.is_passed_on():
        return
    trainer, made, outbox = call.instance.trainer, probe.recording.steps_made, probe.recording.outbox
    epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
    outbox.say(ProgressSource.LIGHTNING, epoch=trainer.current_epoch + 1, total_epochs=epochs)
    if not trainer.lightning_module.automatic_optimization:
        return  # The script decides when it steps.
    done, left = trainer.global_step, []
    if trainer.max_steps > 0:
        left.append(trainer.max_steps - done)
    if epochs and math.isfinite(trainer.num_training_batches):
        length = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        done_in_epoch = done - trainer.current_epoch * length
        left.append(
            (epochs - trainer.current_epoch) * length - (done_in_epoch if 0 < done_in_epoch <= length else 0)
        )
    if not made:
        outbox.say(ProgressSource.LIGHTNING, steps_before=done)
    outbox.say(ProgressSource.LIGHTNING, total_steps=made + max(min(left), 0) if left else None)
