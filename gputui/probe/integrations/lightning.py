"""Lightning, under both its names: its logged metrics, its length, and when it evaluates and saves."""

from __future__ import annotations

import math
import sys
import weakref
from types import ModuleType
from typing import Any

from gputui.probe import logged, output
from gputui.probe.patches import call_after, time_as, wrap
from gputui.probe.watcher import watcher
from gputui.protocol.reporters import ProgressSource, Reporter
from gputui.protocol.series import Phase

_taken: weakref.WeakKeyDictionary[Any, dict[tuple[str, bool], weakref.ref[Any]]] = weakref.WeakKeyDictionary()
"""For each trainer's connector, the tensor that each metric had last. A new value is a new tensor."""


def hook(module: ModuleType) -> None:
    package = module.__name__.removesuffix(".trainer.trainer")
    call_after(module._LoggerConnector, "on_batch_end", _batch_ended, needed=False)
    for name in ("on_epoch_end", "update_eval_epoch_metrics"):
        call_after(module._LoggerConnector, name, _epoch_ended, needed=False)
    wrap(module._LoggerConnector, "log_metrics", _unreported)
    call_after(
        sys.modules[f"{package}.loops.fit_loop"]._FitLoop, "on_advance_start", _say_length, needed=False
    )
    time_as(Phase.EVALUATION, sys.modules[f"{package}.loops.evaluation_loop"]._EvaluationLoop, "run")
    time_as(Phase.CHECKPOINT, module.Trainer, "save_checkpoint")
    # The tuner's trials are undone afterwards, so their metrics and their length are not the job's.
    callbacks = sys.modules[f"{package}.callbacks"]
    for finder, search in (("LearningRateFinder", "lr_find"), ("BatchSizeFinder", "scale_batch_size")):
        if hasattr(callbacks, finder):
            wrap(getattr(callbacks, finder), search, _unreported)


def _batch_ended(connector: Any) -> None:
    if connector.trainer.training:  # A validation's batches have no steps of their own.
        _take(connector, on_step=True)


def _epoch_ended(connector: Any) -> None:
    if not connector.trainer.sanity_checking:
        _take(connector, on_step=False)


def _take(connector: Any, *, on_step: bool) -> None:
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
                logged.take(Reporter.LIGHTNING, {forked_name if connector.trainer.training else name: value})


def _unreported(original: Any) -> Any:
    """A function inside which nothing that is logged or printed is taken."""

    def call(*arguments: Any, **options: Any) -> Any:
        with output.passing_on():
            return original(*arguments, **options)

    return call


def _say_length(fit_loop: Any) -> None:
    if output.is_passed_on():
        return
    trainer, made = fit_loop.trainer, watcher.steps_made
    epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
    watcher.outbox.say(ProgressSource.LIGHTNING, epoch=trainer.current_epoch + 1, total_epochs=epochs)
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
        watcher.outbox.say(ProgressSource.LIGHTNING, steps_before=done)
    watcher.outbox.say(ProgressSource.LIGHTNING, total_steps=made + max(min(left), 0) if left else None)
