"""Takes a trial through the states that protocol/trials.py describes, as each step's first pass starts.

Only rank 0 waits and reports. The other ranks wait for it by themselves.
"""

from __future__ import annotations

import atexit
import copy
import json
import math
import os
import posix
import time
import weakref
from collections.abc import Callable, Generator
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from gputui.probe.core import exits
from gputui.probe.core.observer import Observer, ObserverContext
from gputui.probe.core.script.batches import Epoch
from gputui.probe.trial.pacing import larger_batch, seeds
from gputui.probe.trial.pacing.loader_log import LoaderLog
from gputui.probe.trial.pacing.step_profile import TrialProfiler
from gputui.protocol.speedups import TRIED_BY_AUTO, SpeedUp, in_order
from gputui.protocol.trials import (
    CHOSEN,
    ENOUGH,
    FINISHED,
    GO,
    REPORT,
    WAITING,
    WARM_STEPS,
    Choice,
    Pace,
    TrialReport,
)
from gputui.speedups import start
from gputui.speedups.choice import plan
from gputui.speedups.choice.weighing import Weighing
from gputui.speedups.data.loaders import workers_behind
from gputui.speedups.switchboard import Switchboard
from gputui.torch_private.core import DYNAMO_TRACER, LoaderIterator
from gputui.torch_private.progress import has_live_workers, ready_batches, requested_batches
from gputui.torch_tools.process import in_data_worker, rank_and_size

_FILLING_PATIENCE_S = 10.0
_POLL_S = 0.05
_PHASES_OF_EACH_STEP_FROM_S = 0.015
"""With many workers a loop waits in only a few of its steps, which a sample of a short trial can miss."""

Steps = Generator[None, None, None]
"""Each `yield` lets the script make a step."""


class Pacer(Observer):
    def __init__(
        self, context: ObserverContext, pace: Pace, folder: str, want_only_losses: Callable[[], None]
    ) -> None:
        super().__init__(context)
        self._pace, self._folder = pace, folder
        self._want_only_losses = want_only_losses
        self._made_at = self._began_at = time.perf_counter()
        self._has_branched = self._avoids_cudnn = self._has_evaluated = False
        self._plain_ms: float | None = None
        self._warm_up_s = 0.0
        self._steps, self._backward_calls = -1, 0
        self._states = self._go_through_the_states()
        self._weighing: Weighing | None = None
        self._profiler: TrialProfiler | None = None
        self._compiling_steps: set[int] = set()
        self._logs: list[LoaderLog] = []
        self._log_of: weakref.WeakKeyDictionary[DataLoader[Any], LoaderLog] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[LoaderIterator, tuple[LoaderLog, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._process: int | None = None
        """The one that trains, as opposed to its forks, until it has reported."""
        seeds.seed_the_start()

    def optimizer_made(self, optimizer: Optimizer) -> None:
        seeds.nudge(optimizer, self._pace.draw)
        if not self._has_branched:
            self._has_branched = True
            self._began_at = time.perf_counter()
            seeds.branch(self._pace.draw)

    def switched_to_eval(self, model: Module) -> None:
        self._has_evaluated |= self._steps > 0
        if self._profiler:
            self._profiler.has_met_an_evaluation = True

    # Loaders

    def loader_started(self, loader: DataLoader[Any], iterator: LoaderIterator) -> None:
        self._passes.pop(iterator, None)
        self._has_evaluated |= not torch.is_grad_enabled()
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
            if log.lengths_vary and not self._avoids_cudnn:
                self._avoid_cudnns_attention()

    def loader_ended(self, iterator: LoaderIterator) -> None:
        log, number = self._passes.get(iterator, (None, 0))
        if log:
            log.end_pass(number)

    def _avoid_cudnns_attention(self) -> None:
        """It plans anew for each length. That slow start outlasts a trial, and would flatter any gain."""
        self._avoids_cudnn = True
        if SpeedUp.ATTENTION not in start.applier().board.wanted:
            torch.backends.cuda.enable_cudnn_sdp(False)

    # States

    def backward_called(self) -> None:
        self._backward_calls += 1
        if self.recording.steps_made != self._steps and not self.recording.capture:
            self._steps = self.recording.steps_made
            next(self._states, None)

    def _go_through_the_states(self) -> Steps:
        applier = start.applier()
        if self._pace.choosing:
            applier.board.wanted -= TRIED_BY_AUTO - set(self._pace.choosing.among)
            applier.chooser.plan_for = self._choose
        if rank_and_size()[0]:
            return
        self._begin()
        while self._steps < WARM_STEPS:
            yield
        self._wait_for_the_turn()
        applier.board.leave_step_untimed()
        looked_at = 0.0
        while True:
            yield
            if (now := time.perf_counter()) > looked_at + _POLL_S:
                looked_at = now
                if self._exists(ENOUGH):
                    break
        report = self._report(self._steps)
        try:
            if report and self._pace.is_profiled and (not self._pace.choosing or self._exists(CHOSEN)):
                yield from self._find_the_limit(report)
        finally:
            self.recording.settle()
            self._write(FINISHED, "")
        while True:
            time.sleep(1)

    def _begin(self) -> None:
        self._process = os.getpid()
        if not self._has_branched:
            seeds.branch(self._pace.draw)
        self.patches.when_imported(DYNAMO_TRACER, self._hook_compiling)
        atexit.register(self._script_ends)
        exits.before_a_child_ends(self._script_ends)
        exits.before_os_exit(lambda code: self._script_ends())

    def _script_ends(self) -> None:
        self._report(self._steps + 1)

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
        self._write(WAITING, "")
        while not self._exists(GO):
            time.sleep(_POLL_S)

    def _lighten_the_probe(self) -> None:
        """Its cost hides behind a slow loader, and so would count only against the faster side."""
        self._want_only_losses()
        self.script.module_calls.retire()
        if tracker := self.recording.tracker:
            tracker.wants_phases = self._pace.is_first or self._pace.is_profiled
            if self._pace.is_profiled:
                tracker.long_step_s = _PHASES_OF_EACH_STEP_FROM_S

    def _workers_are_busy(self) -> bool:
        iterators = filter(has_live_workers, map(workers_behind, list(self._passes)))
        return any(ready_batches(iterator) < requested_batches(iterator) for iterator in iterators)

    # Choosing

    def _choose(self, board: Switchboard) -> plan.Plan:
        """As `auto` does. Each that it keeps is then weighed, for as long as there is time."""
        choosing = self._pace.choosing
        assert choosing
        while self._steps < self._pace.slow_steps:  # Whatever is timed later would look faster.
            yield 0
        began_at = time.perf_counter()
        yield from plan.choose(board)
        now, weighed_from = time.perf_counter(), self.step
        deadline = min(
            now + choosing.weighing_s,
            self._made_at + (math.inf if choosing.within_s is None else choosing.within_s),
        )
        if self.script.compiles and SpeedUp.COMPILE not in board.in_use:
            board.cannot_pause.add(SpeedUp.TF32)  # The script's own kernels have been compiled with it.
        self._weighing = Weighing(
            board,
            lambda: deadline - time.perf_counter(),
            set_up_s=now - began_at,
            has_pauses=lambda: choosing.has_pauses or self._has_evaluated,
        )
        yield from self._weighing.plan(in_order(choosing.weighs))
        if not board.named:  # Those would be on in the plain steps too.
            plain = yield from plan.time_the_plain_steps(board)
            self._plain_ms = plain.mean_ms + plain.error_ms
        self._write(CHOSEN, json.dumps([weighed_from, self.step]))

    def _find_the_limit(self, report: TrialReport) -> Steps:
        """The report is there already, so nothing is lost if this ends the trial."""
        self._profiler = TrialProfiler(self.recording.gpu or torch.device("cpu"))
        profile = yield from self._profiler.run()
        self._write(REPORT, json.dumps(report := report._replace(profile=profile)))
        log = max(self._logs, key=lambda log: log.fetches, default=None)
        is_the_scripts_compile = self.script.compiles and SpeedUp.COMPILE not in report.choice.in_use
        if log and profile and profile.busy_ms and rank_and_size()[1] == 1 and not is_the_scripts_compile:
            larger = yield from larger_batch.measure(start.applier(), log.rows, lambda: self._backward_calls)
            self._write(REPORT, json.dumps(report._replace(larger_batch=larger)))

    # The report

    def _report(self, steps: int) -> TrialReport | None:
        if os.getpid() != self._process:
            return None
        self._process, board = None, start.applier().board
        given_up = board.taken_back | board.turned_off
        report = TrialReport(
            steps=steps,
            warm_up_s=self._warm_up_s,
            compiles=self.script.compiles,
            compiling_steps=sorted(self._compiling_steps),
            loaders=[log.report() for log in self._logs],
            choice=Choice(
                in_use=in_order(board.in_use | (board.coming & board.wanted)),
                inexact=in_order(board.inexact),
                gains=dict(self._weighing.gains if self._weighing else {}),
                why_not=dict(board.why_not()),
                no_gain=dict(board.why_no_gain()),
                failed={name: why for name, why in given_up.items() if name not in board.dropped},
                coming=in_order((board.coming & board.wanted) - board.in_use),
                plain_ms=self._plain_ms,
                pads_with_dropout=board.pads_with_dropout,
            ),
            avoids_cudnns_attention=self._avoids_cudnn and SpeedUp.ATTENTION in board.applicable,
        )
        self._write(REPORT, json.dumps(report))
        # It is written again after the profile, whose steps must not change what it says of the timed ones.
        return copy.deepcopy(report)

    def _exists(self, name: str) -> bool:
        return posix.access(os.path.join(self._folder, name), os.F_OK)  # Quicker than through the guard.

    def _write(self, name: str, text: str) -> None:
        path = os.path.join(self._folder, name)
        with open(f"{path}.draft", "w") as file:
            file.write(text)
        os.replace(f"{path}.draft", path)
