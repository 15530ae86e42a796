"""What a plain loop shows of its length: its loader's epochs, its scheduler, and a loaded checkpoint."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from gputui.probe.steps.batches import Epoch
from gputui.probe.watcher import watcher
from gputui.protocol.reporters import ProgressSource

_PLACE = re.compile(r"step|iter|epoch|update|episode|^(it|ep|i|n)$")


class _Place(NamedTuple):
    step: int
    at: int
    epoch: int = 0


class Lengths:
    def __init__(self) -> None:
        self._epoch = 0
        self._pass: weakref.ref[Epoch] | None = None
        """The loader's pass that is the epoch under way."""
        self._dataset = self._batches = 0
        self._start = _Place(0, 0)
        """The epoch's first step, and the batches that had been fetched by then."""
        self._has_length = False
        self._scheduler: weakref.ref[Any] | None = None
        self._scheduler_start: _Place | None = None

    def scheduler_made(self, scheduler: Any) -> None:
        """The last counts: one that chains others is made after them."""
        self._scheduler, self._scheduler_start = weakref.ref(scheduler), None

    def model_changed(self) -> None:
        """With a new optimizer, as for the next fold, the epochs start again."""
        self._epoch = 0

    def checkpoint_loaded(self, loaded: Any) -> None:
        """Weights alone may be pretrained ones. To resume, a script has to know where it was."""
        if not watcher.steps_made and isinstance(loaded, dict) and any(map(_is_a_place, loaded.items())):
            watcher.outbox.say(ProgressSource.CHECKPOINT)

    def optimizer_restored(self, optimizer: Any) -> None:
        state: dict[str, Any] = next(iter(optimizer.state.values()), {})
        count = state.get("step")
        # On a GPU, reading it would make the host wait.
        is_readable = count is not None and getattr(count, "is_cpu", True)
        if state and not watcher.steps_made:
            watcher.outbox.say(
                ProgressSource.CHECKPOINT, steps_before=max(int(count or 0), 0) if is_readable else None
            )

    def look(self, passes: Iterable[Epoch]) -> None:
        """Is called at the first pass of some steps, among them the first of each epoch."""
        step = watcher.steps_made + 1
        trained = [one for one in passes if one.trained_on]
        own = [one for one in trained if one.dataset == self._dataset] or trained[:1]
        if own:
            self._follow(own[-1], step)
        if scheduler := self._scheduler and self._scheduler():
            with suppress(TypeError, LookupError):  # A script's own scheduler may use these names otherwise.
                self._follow_scheduler(scheduler, step)

    def _follow(self, current: Epoch, step: int) -> None:
        iterator = current.iterator()
        fetched = getattr(iterator, "_num_yielded", 0)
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
        self._pass, self._dataset, self._batches, self._start = (
            weakref.ref(current),
            current.dataset,
            batches,
            start,
        )
        if is_a_peek:
            return
        if self._epoch:
            self._say_length(steps)
        self._epoch += 1
        watcher.outbox.say(ProgressSource.LOADER, epoch=self._epoch, epoch_step=start.step)

    def _say_length(self, steps: int) -> None:
        self._has_length = True
        watcher.outbox.say(ProgressSource.LOADER, steps_per_epoch=steps)

    def _follow_scheduler(self, scheduler: Any, step: int) -> None:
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
        watcher.outbox.say(
            ProgressSource.SCHEDULER,
            total_steps=total if total and total > 0 else None,
            total_epochs=epochs,
            steps_before=before or None,
        )


def _is_a_place(item: tuple[Any, Any]) -> bool:
    key, value = item
    return isinstance(key, str) and type(value) is int and _PLACE.search(key) is not None


def _length_of(iterator: Any) -> int:
    """0 where it is unknown. An iterable dataset's `len` is the script's own code, and may read all of it."""
    sampler = getattr(iterator, "_index_sampler", None)
    try:
        return len(sampler) if sampler is not None and iterator._dataset_kind == 0 else 0
    except Exception:
        return 0


def _planned(scheduler: Any) -> int | None:
    """After how many of its own steps a scheduler has run its course. A warm-up's end is not the job's."""
    state = vars(scheduler)
    length = state.get("total_steps") or state.get("T_max")
    if "_milestones" in state:
        last = _planned(state["_schedulers"][-1])
        length = last and state["_milestones"][-1] + last
    elif "power" in state or state.get("end_factor", 1) < state.get("start_factor", 0):
        length = state.get("total_iters")
    elif state.get("lr_lambdas"):  # Those of transformers are partial functions.
        length = getattr(state["lr_lambdas"][0], "keywords", {}).get("num_training_steps")
    return int(length) if isinstance(length, (int, float)) and 1 < length < 2**53 else None
