"""Runs a plan as the job's steps go by."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from gputui.protocol.speedups import TRIED_BY_AUTO, SpeedUp
from gputui.speedups.budgets import RecheckTimer
from gputui.speedups.choice import plan
from gputui.speedups.choice.ranks import RankAgreement
from gputui.speedups.choice.timing import StepTime, TimingWindow
from gputui.speedups.switchboard import Switchboard
from gputui.torch_tools.own_work import own_work

_PLAIN_STEPS = 4
"""No graph hides these, in which the probe looks for silent bugs and counts the FLOPs."""
_STEPS_TO_START = 25
"""By then a speed-up that was asked for by name has begun, if it is going to."""
_HABIT_STEPS, _HABIT_S = 8, 0.3
"""Evaluations with less training between them count as a part of the steps, or none would be timed."""


class Chooser:
    def __init__(self, board: Switchboard, *, times_the_job: bool) -> None:
        self.steps = 0
        self.plan_for: Callable[[Switchboard], plan.Plan] | None = None
        """It can be replaced during the plain steps."""
        if times_the_job:
            self.plan_for = plan.for_auto if board.is_auto else plan.for_named
        self._board = board
        self._plan: plan.Plan | None = None
        self._window: TimingWindow | None = None
        self._latest: StepTime | None = None
        self._due_at = math.inf
        self._evaluated_in = self._trains_since = -math.inf
        self._evaluates_often = False
        self._ranks: RankAgreement | None = None
        board.paused = set(TRIED_BY_AUTO) if board.is_auto else {SpeedUp.REPLAY}

    def evaluation_begins(self) -> None:
        """A stretch with evaluations in it would look slower than one without."""
        steps, trained_s = self.steps - self._evaluated_in, time.perf_counter() - self._trains_since
        # It stays so, or slower steps would be timed without the evaluations that faster ones have.
        self._evaluates_often |= steps > 0 and (steps <= _HABIT_STEPS or trained_s < _HABIT_S)
        self._board.is_step_untimed |= not self._evaluates_often
        self._evaluated_in = self.steps

    def step_ended(self, device: torch.device) -> None:
        board = self._board
        is_untimed, board.is_step_untimed = board.is_step_untimed, False
        if self._evaluated_in == self.steps:
            self._trains_since = time.perf_counter()
        self.steps += 1
        board.set_ups.earn()
        RecheckTimer.count_a_step()
        if self.steps == _PLAIN_STEPS:
            self._start()
        elif self.steps == _STEPS_TO_START and not board.is_auto:
            board.say_what_does_not_apply()
            board.say_what_is_left_out()
        if self._plan and time.perf_counter() >= self._due_at:
            self._window = self._window or TimingWindow(device, self._latest)
            if result := self._window.step_ended(is_untimed):
                self._window, self._latest, self._due_at = None, result, math.inf
                with suppress(StopIteration):
                    self._due_at = time.perf_counter() + self._plan.send(result)
        own_work.times_plain_steps = self._window is not None and SpeedUp.REPLAY in board.paused
        if not board.paused.isdisjoint(board.in_use):
            board.job.leave_step_untimed()  # It is no measure of the run, though it is timed here.
        if self._ranks:
            try:
                self._ranks.exchange()
            except RuntimeError:  # Rank 0 has ended, and its store with it.
                self._ranks = None

    def _start(self) -> None:
        board = self._board
        self._ranks = RankAgreement(board) if RankAgreement.is_needed() and board.wanted else None
        if not board.is_auto:
            board.paused = set()
        if self.plan_for and (self._ranks is None or self._ranks.leads):
            self._plan = self.plan_for(board)
            self._due_at = time.perf_counter() + next(self._plan)
