"""Taking a trial through its states, which protocol/trials.py describes. It acts as a backward pass starts.

Only rank 0 waits and reports. The other ranks wait for it by themselves.
"""

from __future__ import annotations

import atexit
import json
import os
import posix
import sys
import time
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from gputui.probe import exits, link
from gputui.probe.pacing import seeds
from gputui.probe.pacing.samples import LoaderLog, ready_batches
from gputui.probe.patches import call_uncompiled, loop, wrap_for_good
from gputui.probe.speedups.applier import Applier
from gputui.probe.watcher import watcher
from gputui.protocol.speedups import SpeedUp
from gputui.protocol.trials import FINISHED, GO, REPORT, WAITING, WARM_STEPS, Pace, TrialReport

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


class Pacer:
    def __init__(self, pace: Pace, folder: str, applier: Applier) -> None:
        self._pace, self._folder, self._applier = pace, folder, applier
        self._began_at = time.perf_counter()
        self._has_branched = False
        self._warm_up_s = 0.0
        self._released_at: float | None = None
        self._released_after = 0
        """The steps that it had made by then."""
        self._tail: _Tail | None = None
        self._steps = -1
        self._compiling_steps: set[int] = set()
        self._code = ""
        self._logs: list[LoaderLog] = []
        self._log_of: weakref.WeakKeyDictionary[Any, LoaderLog] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[Any, tuple[LoaderLog, int]] = weakref.WeakKeyDictionary()
        self._process: int | None = None
        """The one that trains, as opposed to its forks."""

    def install(self) -> None:
        seeds.seed_the_start()
        self._applier.on_optimizer, self._applier.is_in_a_trial = self._optimizer_made, True
        for module in (torch.autograd, torch.autograd.graph):
            wrap_for_good(module, "_engine_run_backward", self._wrap_backward)
        wrap_for_good(DataLoader, "__iter__", self._wrap_start)
        wrap_for_good(_BaseDataLoaderIter, "__next__", self._wrap_fetch)

    def _optimizer_made(self, optimizer: Any) -> None:
        seeds.nudge(optimizer, self._pace.draw)
        if not self._has_branched:
            self._has_branched, self._began_at = True, time.perf_counter()
            seeds.branch(self._pace.draw)

    # Hooks

    def _wrap_backward(self, original: Any) -> Any:
        def run_backward(*arguments: Any, **options: Any) -> Any:
            is_outermost = torch._C._current_graph_task_id() == -1
            if is_outermost and not torch.compiler.is_compiling() and watcher.steps_made != self._steps:
                call_uncompiled(self._before_a_steps_first_pass)
            return original(*arguments, **options)

        return run_backward

    def _wrap_start(self, original: Any) -> Any:
        def __iter__(loader: Any) -> Any:
            iterator = original(loader)
            self._passes.pop(iterator, None)
            if torch.is_grad_enabled() and not link.in_data_worker():
                if loader not in self._log_of:
                    self._logs.append(LoaderLog(loader))
                    self._log_of[loader] = self._logs[-1]
                log = self._log_of[loader]
                self._passes[iterator] = log, log.begin_pass(watcher.steps_made)
            return iterator

        return __iter__

    def _wrap_fetch(self, original: Any) -> Any:
        def __next__(iterator: Any) -> Any:
            log, number = self._passes.get(iterator, (None, 0))
            try:
                batch = original(iterator)
            except StopIteration:
                if log:
                    log.end_pass(number)
                raise
            if log:
                log.add(number, iterator, batch, watcher.steps_made)
            return batch

        return __next__

    # States

    def _before_a_steps_first_pass(self) -> None:
        if watcher.capturing:
            return
        self._steps = steps = watcher.steps_made
        if link.rank_and_size()[0]:
            return
        if self._process is None:
            self._begin()
        if any(log.workers and log.first_steps[1:] == [steps] for log in self._logs):
            # A second epoch shows whether workers can stay, and the script may end before the trial does.
            self._write_the_code()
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
        self._write_the_code()
        if module := sys.modules.get("torch._dynamo.output_graph"):
            self._hook_compiling(module)
        # For a script that ends by itself.
        atexit.register(self._report)
        exits.before_a_child_ends(self._report)
        exits.before_os_exit(lambda code: self._report())

    def _write_the_code(self) -> None:
        with suppress(Exception):  # The trial's figures stand without it.
            self._code = self._applier.recipe.code()

    def _hook_compiling(self, module: Any) -> None:
        def make(original: Any) -> Any:
            def __init__(*arguments: Any, **options: Any) -> None:
                self._compiling_steps.add(watcher.steps_made + 1)
                original(*arguments, **options)

            return __init__

        wrap_for_good(module.OutputGraph, "__init__", make)

    def _wait_for_the_turn(self) -> None:
        if watcher.gpu is not None and watcher.gpu.type == "cuda":
            torch.cuda.synchronize(watcher.gpu)
        self._warm_up_s = time.perf_counter() - self._began_at
        self._write_the_code()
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
        loop.figures.counter.turn_off()
        loop.inspector.turn_off()
        loop.calls.retire()
        if watcher.tracker:
            watcher.tracker.wants_phases = self._pace.times_phases

    def _workers_are_busy(self) -> bool:
        iterators = [one for one, (log, _) in list(self._passes.items()) if log.workers]
        return any(
            ready_batches(one) < one._send_idx - one._rcvd_idx
            for one in iterators
            if not getattr(one, "_shutdown", True)
        )

    def _has_run_enough(self, steps: int, seconds: float) -> bool:
        pace, timed = self._pace, steps - self._released_after
        if seconds >= pace.most_s:
            return timed >= _FEWEST_TIMED_STEPS
        if steps < pace.steps or seconds < pace.least_s:
            return False
        log = max(self._logs, key=lambda one: one.fetches, default=None)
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
        starts = sorted({0, *max(self._logs, key=lambda one: one.fetches).first_steps})
        epoch_steps = starts[-1] - starts[-2] if len(starts) > 1 else 0
        self._tail = _Tail(steps, steps + epoch_steps, time.perf_counter() + self._pace.tail_s)
        for log in self._logs:
            log.notes_samples = False

    def _has_a_whole_tail(self, tail: _Tail, steps: int) -> bool:
        return steps > tail.until_step and time.perf_counter() > tail.until

    def _finish(self) -> None:
        self._write_the_code()
        watcher.settle()
        self._report()
        self._touch(FINISHED)
        while True:
            time.sleep(1)

    def _report(self) -> None:
        if os.getpid() != self._process:
            return
        why_not = self._applier.why_not()
        for log in self._logs:
            if reason := log.why_no_workers(self._steps):
                why_not.setdefault(SpeedUp.WORKERS, reason)
        report = TrialReport(
            warm_up_s=self._warm_up_s,
            compiles=loop.habits.compiles,
            compiling_steps=sorted(self._compiling_steps),
            why_not={str(one): reason for one, reason in why_not.items()},
            code=self._code,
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
