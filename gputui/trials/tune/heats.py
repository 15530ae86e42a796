"""Running a round in heats. The trials of a heat start and compile side by side, and are timed in turn."""

import math
from collections.abc import Callable

from gputui.analysis.tuning.measurement import Measurement
from gputui.protocol.speedups import ENGINES
from gputui.trials.tune import room
from gputui.trials.tune.bench import ENDING_S, Bench, Round, TrialRequest
from gputui.trials.tune.live_trial import LiveTrial, TrialState
from gputui.units import clock

_HANG_FACTOR, _HANG_S, _COMPILING_S = 3, 10.0, 240.0
"""A trial hangs if it goes so many times as long without a step as any baseline did, and so much longer."""
_OVERTIME = 0.1

Start = Callable[[TrialRequest, bool], LiveTrial]


class Heats:
    def __init__(self, bench: Bench, start: Start) -> None:
        """`start` launches a trial, and is told whether others start beside it."""
        self.running: list[LiveTrial] = []
        self.round: Round | None = None
        self.on_measured: Callable[[LiveTrial], None] = lambda trial: None
        self._bench, self._start = bench, start
        self._queue: list[int] = []
        """The indices of the round's requests that have not started."""
        self._alone: set[int] = set()
        self._indices: dict[LiveTrial, int] = {}
        self._measurements: dict[int, Measurement] = {}
        self._baseline_quiet_s = self._baseline_start_s = 0.0
        self._script_compiles = False
        """Any change may then make it compile again, while the baseline's kernels are cached."""

    def begin(self, one: Round) -> None:
        self.round, self._queue = one, list(range(len(one.requests)))
        self._alone, self._measurements = set(), {}

    def poll(self, *, stopping: bool) -> list[Measurement] | None:
        """Moves the round on. Returns its measurements once it is over."""
        assert self.round
        for trial in self.running:
            trial.poll()
        self._collect()
        left_s = -math.inf if stopping else self._bench.left_s() - self.round.ends_with_s
        self._end_the_late(left_s)
        if not self.running:
            self._start_a_heat(self.round, left_s)
        self._give_the_next_turn()
        if self.running:
            return None
        return [self._measurements[index] for index in range(len(self.round.requests))]

    def _collect(self) -> None:
        for trial in list(self.running):
            if not trial.request.changes:
                self._baseline_quiet_s = max(self._baseline_quiet_s, trial.longest_quiet_s)
            if trial.measurement is None:
                continue
            self.running.remove(trial)
            index = self._indices.pop(trial)
            if trial.has_company and room.may_come_from_company(trial.measurement):
                self._queue.append(index)
                self._alone.add(index)
                self._bench.width = max(self._bench.width // 2, 1)
                continue
            if not trial.request.changes and trial.measurement.is_timed:
                self._baseline_start_s = trial.measurement.start_s
                self._script_compiles = trial.measurement.compiles
            self._measurements[index] = trial.measurement
            self.on_measured(trial)

    def _end_the_late(self, left_s: float) -> None:
        assert self.round
        waiting = sum(trial.state is TrialState.WAITING for trial in self.running)
        for trial in self.running:
            patience_s = _HANG_FACTOR * self._baseline_quiet_s + _HANG_S
            patience_s += _COMPILING_S if trial.request.changes & ENGINES or self._script_compiles else 0
            # One that is slow to compile must not take the time of those that wait for it.
            holds_up = trial.state is TrialState.WARMING and left_s < waiting * (
                self.round.expected_s + 2 * ENDING_S
            )
            # What has been paid for by its start may run a little into the time that is kept for later.
            overtime_s = 0 if trial.state is TrialState.WARMING else _OVERTIME * self.round.ends_with_s
            if left_s < -overtime_s or holds_up:
                trial.cut()
            elif trial.request.changes and trial.quiet_s > patience_s:
                where = (
                    f"after step {trial.run.steps_made:,}"
                    if trial.run.steps_made
                    else "before its first step"
                )
                trial.fail(f"It hung {where}, and was ended after {clock(trial.quiet_s)}.")

    def _start_a_heat(self, one: Round, left_s: float) -> None:
        timed_s = max(left_s - self._baseline_start_s - ENDING_S, 0)
        has_time_for = int(timed_s / one.expected_s) if one.expected_s else int(timed_s > 0)
        together = [index for index in self._queue if index not in self._alone]
        indices = (together[: self._bench.width] or self._queue[:1])[: max(has_time_for, 0)]
        for index in indices:
            trial = self._start(one.requests[index], len(indices) > 1)
            self._queue.remove(index)
            self.running.append(trial)
            self._indices[trial] = index
        while not indices and self._queue:
            index = self._queue.pop()
            self._measurements[index] = Measurement(changes=one.requests[index].changes, was_cut=True)

    def _give_the_next_turn(self) -> None:
        states = {trial.state for trial in self.running}
        if states == {TrialState.WAITING}:
            self.running[0].release()
