"""Taking a trial through its states, which protocol/trials.py describes. It acts as a backward pass starts.

Only rank 0 waits and reports. The other ranks wait for it by themselves.
"""

from __future__ import annotations

import atexit
import json
import os
import posix
import time
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from gputui.probe.core import exits
from gputui.probe.core.observer import Observer, ObserverContext
from gputui.probe.core.script.batches import Epoch
from gputui.probe.trial.pacing import seeds
from gputui.probe.trial.pacing.loader_log import LoaderLog
from gputui.protocol.trials import FINISHED, GO, REPORT, WAITING, WARM_STEPS, Pace, TrialReport
from gputui.speedups.applier import Applier
from gputui.speedups.data.loaders import workers_behind
from gputui.torch_private.core import DYNAMO_TRACER, LoaderIterator
from gputui.torch_private.progress import has_live_workers, ready_batches, requested_batches
from gputui.torch_tools.process import in_data_worker, rank_and_size

_FEWEST_TIMED_STEPS = 6
_EPOCHS = 2
"""The first epoch's end is unlike the others, so a trial needs two."""
_FILLING_PATIENCE_S = 10.0
_SHORT_STEP_S = 0.02
_POLL_S = 0.05


class _Tail(NamedTuple):
    steps_before: int
    until_step: int
    until: float


class Pacer(Observer):
    def __init__(
        self,
        context: ObserverContext,
        pace: Pace,
        folder: str,
        applier: Applier,
        want_only_losses: Callable[[], None],
    ) -> None:
        super().__init__(context)
        self._pace, self._folder, self._applier = pace, folder, applier
        self._want_only_losses = want_only_losses
        self._began_at = time.perf_counter()
        self._has_branched = False
        self._warm_up_s = 0.0
        self._released_at: float | None = None
        self._released_after = 0
        """The steps that it had made by then."""
        self._tail: _Tail | None = None
        self._steps = -1
        self._compiling_steps: set[int] = set()
        self._logs: list[LoaderLog] = []
        self._log_of: weakref.WeakKeyDictionary[DataLoader[Any], LoaderLog] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[LoaderIterator, tuple[LoaderLog, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._process: int | None = None
        """The one that trains, as opposed to its forks."""
        seeds.seed_the_start()

    def optimizer_made(self, optimizer: Optimizer) -> None:
        seeds.nudge(optimizer, self._pace.draw)
        if not self._has_branched:
            self._has_branched = True
            self._began_at = time.perf_counter()
            seeds.branch(self._pace.draw)

    # Loaders

    def loader_started(self, loader: DataLoader[Any], iterator: LoaderIterator) -> None:
        self._passes.pop(iterator, None)
        if torch.is_grad_enabled() and not in_data_worker():
            if loader not in self._log_of:
                self._logs.append(LoaderLog(loader))
                self._log_of[loader] = self._logs[-1]
            log = self._log_of[loader]
            self._passes[iterator] = log, log.begin_pass(self.recording.steps_made)

    def batch_fetched(self, epoch: Epoch, iterator: LoaderIterator, batch: object) -> None:
        log, number = self._passes.get(iterator, (None, 0))
        if log:
            log.add(number, iterator, batch, self.recording.steps_made)

    def loader_ended(self, iterator: LoaderIterator) -> None:
        log, number = self._passes.get(iterator, (None, 0))
        if log:
            log.end_pass(number)

    # States

    def backward_called(self) -> None:
        if (
            self.recording.steps_made == self._steps or self.recording.capture
        ):  # It acts at a step's first pass.
            return
        self._steps = steps = self.recording.steps_made
        if rank_and_size()[0]:
            return
        if self._process is None:
            self._begin()
        if self._released_at is None:
            if steps >= WARM_STEPS:
                self._wait_for_the_turn()
        elif self._tail is not None:
            if self._has_a_whole_tail(self._tail, steps):
                self._finish()
        elif self._has_run_enough(steps, seconds := time.perf_counter() - self._released_at):
            is_short = seconds < _SHORT_STEP_S * (steps - self._released_after)
            if not (self._pace.tail_s and self._logs and is_short):
                self._finish()
            self._begin_the_tail(steps)

    def _begin(self) -> None:
        self._process = os.getpid()
        if not self._has_branched:
            seeds.branch(self._pace.draw)
        self.patches.when_imported(DYNAMO_TRACER, self._hook_compiling)
        # For a script that ends by itself.
        atexit.register(self._report)
        exits.before_a_child_ends(self._report)
        exits.before_os_exit(lambda code: self._report())

    def _hook_compiling(self, module: ModuleType) -> None:
        def compiles(call: object) -> None:
            self._compiling_steps.add(self.step)

        self.patches.listen(module.OutputGraph, "__init__", before=compiles, in_compiler=True)

    def _wait_for_the_turn(self) -> None:
        if self.recording.gpu is not None and self.recording.gpu.type == "cuda":
            torch.cuda.synchronize(self.recording.gpu)
        self._warm_up_s = time.perf_counter() - self._began_at
        self._lighten_the_probe()
        deadline = time.monotonic() + _FILLING_PATIENCE_S
        # Workers that are still filling their queue would slow the trial whose turn it is.
        while self._workers_are_busy() and time.monotonic() < deadline and not self._exists(GO):
            time.sleep(_POLL_S)
        self._touch(WAITING)
        while not self._exists(GO):
            time.sleep(_POLL_S)
        self._released_at, self._released_after = time.perf_counter(), self._steps

    def _lighten_the_probe(self) -> None:
        """Its cost hides behind a slow loader, and so would count only against the faster side."""
        self._want_only_losses()
        self.script.module_calls.retire()
        if self.recording.tracker:
            self.recording.tracker.wants_phases = self._pace.times_phases

    def _workers_are_busy(self) -> bool:
        iterators = filter(has_live_workers, map(workers_behind, list(self._passes)))
        return any(ready_batches(iterator) < requested_batches(iterator) for iterator in iterators)

    def _has_run_enough(self, steps: int, seconds: float) -> bool:
        pace, timed = self._pace, steps - self._released_after
        if seconds >= pace.most_s:
            return timed >= _FEWEST_TIMED_STEPS
        if steps < pace.steps or seconds < pace.least_s:
            return False
        log = max(self._logs, key=lambda log: log.fetches, default=None)
        if log is None:
            return True
        if timed < 3 * log.prefetched:  # The first of them were prepared while it waited.
            return False
        if not pace.is_first:
            return True
        if log.batches_an_epoch is None:
            return len(log.first_steps) != _EPOCHS
        fetches_left = _EPOCHS * log.batches_an_epoch + WARM_STEPS - log.fetches
        seconds_left = fetches_left * steps / max(log.fetches, 1) * seconds / timed
        return fetches_left <= 0 or seconds + seconds_left > pace.most_s

    def _begin_the_tail(self, steps: int) -> None:
        starts = sorted({0, *max(self._logs, key=lambda log: log.fetches).first_steps})
        epoch_steps = starts[-1] - starts[-2] if len(starts) > 1 else 0
        self._tail = _Tail(steps, steps + epoch_steps, time.perf_counter() + self._pace.tail_s)
        for log in self._logs:
            log.notes_samples = False

    def _has_a_whole_tail(self, tail: _Tail, steps: int) -> bool:
        return steps > tail.until_step and time.perf_counter() > tail.until

    def _finish(self) -> None:
        self.recording.settle()
        self._report()
        self._touch(FINISHED)
        while True:
            time.sleep(1)

    def _report(self) -> None:
        if os.getpid() != self._process:
            return
        why_not = self._applier.board.why_not()
        report = TrialReport(
            warm_up_s=self._warm_up_s,
            compiles=self.script.compiles,
            compiling_steps=sorted(self._compiling_steps),
            why_not={str(speedup): reason for speedup, reason in why_not.items()},
            loaders=[log.report() for log in self._logs],
            steps_before_the_tail=self._tail.steps_before if self._tail else 0,
        )
        path = os.path.join(self._folder, REPORT)
        with open(f"{path}.draft", "w") as file:
            json.dump(report, file)
        os.replace(f"{path}.draft", path)

    def _exists(self, name: str) -> bool:
        return posix.access(os.path.join(self._folder, name), os.F_OK)  # Quicker than through the guard.

    def _touch(self, name: str) -> None:
        os.close(os.open(os.path.join(self._folder, name), os.O_WRONLY | os.O_CREAT))
