"""Sends how far a plain loop is, from its loader's epochs, its scheduler, and a loaded checkpoint."""

from __future__ import annotations

import math
import re
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, SequentialLR

from gputui.probe.core.backward.losses import BackwardPass
from gputui.probe.core.observer import NEVER, Observer, ObserverContext
from gputui.probe.core.script.batches import Epoch
from gputui.protocol.reporters import ProgressSource
from gputui.torch_private import progress as private
from gputui.torch_private.core import LoaderIterator, batches_given, sampler_of
from gputui.torch_tools.patching import HookedCall

_PLACE = re.compile(r"step|iter|epoch|update|episode|^(it|ep|i|n)$")


class _Place(NamedTuple):
    step: int
    at: int
    epoch: int = 0


class ProgressWatch(Observer):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._epoch = 0
        self._pass: weakref.ref[Epoch] | None = None
        """The loader's pass that is the epoch under way."""
        self._dataset = self._batches = 0
        self._start = _Place(0, 0)
        """The epoch's first step, and the batches that had been fetched by then."""
        self._has_length = False
        self._scheduler: weakref.ref[LRScheduler] | None = None
        self._scheduler_start: _Place | None = None
        # Not around `step`, which runs at each step, nor around `__init__`, whose warnings name their caller.
        self.patches.listen(LRScheduler, private.SCHEDULER_FIRST_STEP, after=self._scheduler_made)
        self.patches.listen(SequentialLR, "__init__", after=self._scheduler_made)
        self.patches.listen(torch.serialization, private.LOAD_CHECKPOINT, after=self._checkpoint_loaded)
        self.patches.listen(Optimizer, "load_state_dict", after=self._optimizer_restored)

    def next_needed_step(self) -> int:
        return NEVER  # The first step of each epoch is timed, and so is seen in full.

    def optimizer_made(self, optimizer: Optimizer) -> None:
        """With a new optimizer, as for the next fold, the epochs start again."""
        self._epoch = 0

    def _scheduler_made(self, call: HookedCall) -> None:
        """The last counts: one that chains others is made after them."""
        self._scheduler = weakref.ref(call.instance)
        self._scheduler_start = None

    def _checkpoint_loaded(self, call: HookedCall) -> None:
        """Weights alone may be pretrained ones. To resume, a script has to know where it was."""
        loaded = call.result
        if (
            not self.recording.steps_made
            and isinstance(loaded, dict)
            and any(map(_is_a_place, loaded.items()))
        ):
            self.recording.outbox.say(ProgressSource.CHECKPOINT)

    def _optimizer_restored(self, call: HookedCall) -> None:
        state: dict[str, Any] = next(iter(call.instance.state.values()), {})
        count = state.get("step")
        # On a GPU, reading it would make the host wait.
        is_readable = count is not None and getattr(count, "is_cpu", True)
        if state and not self.recording.steps_made:
            self.recording.outbox.say(
                ProgressSource.CHECKPOINT, steps_before=max(int(count or 0), 0) if is_readable else None
            )

    def pass_starts(self, backward: BackwardPass) -> None:
        tracker, step = self.recording.tracker, self.step
        if (
            not (backward.trains and self.recording.passes.current().count == 1 and tracker)
            or tracker.is_mid_round
        ):
            return
        trained = [epoch for epoch in self.script.batches.epochs if epoch.trained_on]
        own = [epoch for epoch in trained if epoch.dataset == self._dataset] or trained[:1]
        if own:
            self._follow(own[-1], step)
        if scheduler := self._scheduler and self._scheduler():
            with suppress(TypeError, LookupError):  # A script's own scheduler may use these names otherwise.
                self._follow_scheduler(scheduler, step)

    def _follow(self, current: Epoch, step: int) -> None:
        iterator = current.iterator()
        fetched = 0 if iterator is None else batches_given(iterator)
        if self._pass is None or self._pass() is not current:
            self._begin(current, _Place(step, fetched), _length_of(iterator))
        elif (
            not self._has_length and self._start.at < fetched < self._batches and step >= self._start.step + 2
        ):
            per_step = (fetched - self._start.at) / (step - self._start.step)
            self._say_length(math.ceil(self._batches / per_step))

    def _begin(self, current: Epoch, start: _Place, batches: int) -> None:
        steps = start.step - self._start.step
        is_a_peek = batches != 1 and (current.iterator() is None or (self._epoch > 0 and steps < 2))
        self._pass = weakref.ref(current)
        self._dataset = current.dataset
        self._batches = batches
        self._start = start
        if is_a_peek:
            return
        if self._epoch:
            self._say_length(steps)
        self._epoch += 1
        self.recording.outbox.say(ProgressSource.LOADER, epoch=self._epoch, epoch_step=start.step)

    def _say_length(self, steps: int) -> None:
        self._has_length = True
        self.recording.outbox.say(ProgressSource.LOADER, steps_per_epoch=steps)

    def _follow_scheduler(self, scheduler: LRScheduler, step: int) -> None:
        count = getattr(scheduler, "last_epoch", None)
        if not isinstance(count, int):
            return
        start = self._scheduler_start = self._scheduler_start or _Place(step, count, self._epoch)
        steps, moved, length = step - start.step, count - start.at, _planned(scheduler)
        if steps < 2:
            return
        total = epochs = before = None
        if moved > 0 and moved % steps == 0:
            # It may be stepped before the update, or once for each rank.
            done = start.at // (moved // steps) if start.at > moved // steps else 0
            total = start.step - 1 + math.ceil(length / (moved // steps)) - done if length else None
            before = done if start.step == 1 else None
        elif self._epoch and moved == self._epoch - start.epoch and start.at <= 1 and start.step == 1:
            epochs = length
        self.recording.outbox.say(
            ProgressSource.SCHEDULER,
            total_steps=total if total and total > 0 else None,
            total_epochs=epochs,
            steps_before=before or None,
        )


def _is_a_place(item: tuple[object, object]) -> bool:
    key, value = item
    return isinstance(key, str) and type(value) is int and _PLACE.search(key) is not None


def _length_of(iterator: LoaderIterator | None) -> int:
    """0 where it is unknown. An iterable dataset's `len` is the script's own code, and may read all of it."""
    try:
        return len(sampler_of(iterator)) if iterator is not None and private.reads_by_index(iterator) else 0
    except Exception:
        return 0


def _planned(scheduler: LRScheduler) -> int | None:
    """After how many of its own steps a scheduler has run its course. A warm-up's end is not the job's."""
    state = vars(scheduler)
    length = state.get("total_steps") or state.get("T_max")
    if sequence := private.last_in_sequence(scheduler):
        start, last = sequence
        length = (last_length := _planned(last)) and start + last_length
    elif "power" in state or state.get("end_factor", 1) < state.get("start_factor", 0):
        length = state.get("total_iters")
    elif state.get("lr_lambdas"):  # Those of transformers are partial functions.
        length = getattr(state["lr_lambdas"][0], "keywords", {}).get("num_training_steps")
    return int(length) if isinstance(length, (int, float)) and 1 < length < 2**53 else None
