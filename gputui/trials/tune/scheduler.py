"""Schedules the trials of a round. As many as the machine holds warm up at once, and are timed in turn."""

import math
import re
from collections.abc import Callable

from gputui.analysis.tuning.measurement import Measurement
from gputui.analysis.verdict import Verdict
from gputui.data.run import RunData
from gputui.protocol import resources
from gputui.protocol.series import GpuSeries, StepSeries
from gputui.protocol.speedups import SpeedUp
from gputui.trials.tune.budget import ENDING_S, Budget, Round, TrialRequest
from gputui.trials.tune.timed_trial import TimedTrial, TrialState
from gputui.units import GB, clock

_HANG_FACTOR, _HANG_S, _COMPILING_S = 3, 20.0, 240.0
"""A trial hangs if it goes so many times as long without a step as any baseline did, and so much longer."""
_OVERTIME = 0.1

Start = Callable[[TrialRequest, bool], TimedTrial]
_MAX_CONCURRENT = 6
_SHARE_OF_RAM = 0.6
_SHARE_OF_VRAM = 0.3
"""For those that wait. The trial whose turn it is needs the rest for its graphs, as a real run would."""
_GROWTH = 1.25
"""A trial with speed-ups may take so much more memory than the baseline."""
_COMPILER_RAM_GB, _CONTEXT_VRAM_GB = 1.5, 1.5
_BATCHES_IN_FLIGHT = 64
"""Those of 16 workers, in shared memory and once more in pinned memory."""
_SIGNS_OF_CONTENTION = re.compile(
    r"memory|alloc|signal|SIG[A-Z]|killed|in use|lock|busy|unavailable|no space|CUDNN_STATUS|CUBLAS_STATUS",
    re.I,
)


class TrialScheduler:
    def __init__(self, budget: Budget, start: Start) -> None:
        """`start` launches a trial, and is told whether others start beside it."""
        self.running: list[TimedTrial] = []
        self.round: Round | None = None
        self.on_measured: Callable[[TimedTrial], None] = lambda trial: None
        self._budget, self._start = budget, start
        self._queue: list[int] = []
        """The indices of the round's requests that have not started."""
        self._must_run_alone: set[int] = set()
        self._indices: dict[TimedTrial, int] = {}
        self._measurements: dict[int, Measurement] = {}
        self._baseline_idle_s = self._baseline_start_s = 0.0
        self._script_compiles = False
        """Any change may then make it compile again, while the baseline's kernels are cached."""

    def begin(self, next_round: Round) -> None:
        self.round = next_round
        self._queue = list(range(len(next_round.requests)))
        self._must_run_alone = set()
        self._measurements = {}

    def poll(self, *, stopping: bool) -> list[Measurement] | None:
        """Moves the round on. Returns its measurements once it is over."""
        assert self.round
        for trial in self.running:
            trial.poll()
        self._collect()
        left_s = -math.inf if stopping else self._budget.left_s() - self.round.ends_with_s
        self._end_overdue_trials(left_s)
        if not self.running:
            self._start_a_batch(self.round, left_s)
        self._time_the_next()
        if self.running:
            return None
        return [self._measurements[index] for index in range(len(self.round.requests))]

    def _collect(self) -> None:
        for trial in list(self.running):
            if trial.request.is_baseline:
                self._baseline_idle_s = max(self._baseline_idle_s, trial.longest_idle_s)
            if trial.measurement is None:
                continue
            self.running.remove(trial)
            index = self._indices.pop(trial)
            if trial.is_concurrent and _may_be_from_contention(trial.measurement):
                self._queue.append(index)
                self._must_run_alone.add(index)
                self._budget.concurrency = max(self._budget.concurrency // 2, 1)
                continue
            if trial.request.is_baseline and trial.measurement.is_timed:
                self._baseline_start_s = trial.measurement.start_s
                self._script_compiles = trial.measurement.compiles
            self._measurements[index] = trial.measurement
            self.on_measured(trial)

    def _end_overdue_trials(self, left_s: float) -> None:
        assert self.round
        waiting = sum(trial.state is TrialState.WAITING for trial in self.running)
        for trial in self.running:
            timeout_s = _HANG_FACTOR * self._baseline_idle_s + _HANG_S
            timeout_s += (
                _COMPILING_S if SpeedUp.COMPILE in trial.request.changes or self._script_compiles else 0
            )
            # One that is slow to compile must not take the time of those that wait for it.
            delays_others = trial.state is TrialState.WARMING and left_s < waiting * (
                self.round.expected_s + 2 * ENDING_S
            )
            # What has been paid for by its start may run a little into the time that is kept for later.
            overtime_s = 0 if trial.state is TrialState.WARMING else _OVERTIME * self.round.ends_with_s
            if left_s < -overtime_s or delays_others:
                trial.cut()
            elif not trial.request.is_baseline and trial.idle_s > timeout_s:
                where = (
                    f"after step {trial.run.steps_made:,}"
                    if trial.run.steps_made
                    else "before its first step"
                )
                trial.fail(f"It hung {where}, and was ended after {clock(trial.idle_s)}.")

    def _start_a_batch(self, current: Round, left_s: float) -> None:
        timed_s = max(left_s - self._baseline_start_s - ENDING_S, 0)
        has_time_for = int(timed_s / current.expected_s) if current.expected_s else int(timed_s > 0)
        together = [index for index in self._queue if index not in self._must_run_alone]
        indices = (together[: self._budget.concurrency] or self._queue[:1])[: max(has_time_for, 0)]
        for index in indices:
            trial = self._start(current.requests[index], len(indices) > 1)
            self._queue.remove(index)
            self.running.append(trial)
            self._indices[trial] = index
        while not indices and self._queue:
            index = self._queue.pop()
            self._measurements[index] = Measurement(changes=current.requests[index].changes, was_cut=True)

    def _time_the_next(self) -> None:
        states = {trial.state for trial in self.running}
        if states == {TrialState.WAITING}:
            self.running[0].release()


def max_concurrent_trials(run: RunData, verdict: Verdict, baseline: Measurement) -> int:
    """By the baseline's trial. Ranks would fight over a port, and another job over the card."""
    device, shared = run.lead.device, any(finding.kind == "shared_gpu" for finding in verdict.findings)
    if device is None or device.kind not in ("cpu", "cuda") or shared or run.world_size > 1:
        return 1
    if len(run.used_cards) > 1 or re.search(
        r"torchrun|torch\.distributed", " ".join(run.config.command or [])
    ):
        return 1
    batch_gb = sum(loader.batch_bytes for loader in baseline.loaders) / GB
    ram_gb = _GROWTH * (verdict.metrics.peak_ram_gb or 4) + _COMPILER_RAM_GB + _BATCHES_IN_FLIGHT * batch_gb
    limits = [_MAX_CONCURRENT, resources.cores(), _SHARE_OF_RAM * resources.spare_ram_bytes() / GB / ram_gb]
    if batch_gb:
        limits.append(resources.spare_shared_memory_bytes() / GB / (_BATCHES_IN_FLIGHT * batch_gb))
    if device.kind == "cuda":
        held_gb = float(run.lead.series[StepSeries.RESERVED_GB].y.max(initial=0))
        used = [float(card.series[GpuSeries.USED_BYTES].y.max(initial=0)) / GB for card in run.used_cards]
        others_gb = max(max(used, default=0) - held_gb - _CONTEXT_VRAM_GB, 0)
        free_gb = (device.memory_bytes or 0) / GB - others_gb
        limits.append(1 + _SHARE_OF_VRAM * free_gb / (held_gb + _CONTEXT_VRAM_GB))
    return max(int(min(limits)), 1)


def _may_be_from_contention(trial: Measurement) -> bool:
    """Whether a trial that failed beside others might not have alone."""
    return trial.failure is not None and (
        trial.is_baseline or bool(_SIGNS_OF_CONTENTION.search(trial.failure))
    )
