"""Turning backward passes and optimizer updates into steps.

A step ends at the first update after a backward pass, and its loss is the sum of what was backpropagated.
Where optimizers take turns, each with a loss of its own, a step is one round of them.

The tracker is in one of three states:

- idle: a step has just ended. A backward pass leads to accumulating. An update alone changes nothing.
- accumulating (`backward_passes` is above 0): losses wait for their update, and more passes add to them. The
  update leads to idle if it ends the step, and otherwise to mid-round.
- mid-round (`_last_update` is set): an optimizer has had its turn, and another may follow in the same step.
  A backward pass leads to accumulating.

An update ends the step if its optimizer is the only one, or is known to be the last of a round. Which one is
last is learnt when an optimizer comes a second time. The step is then ended after the fact, at the time of
the update before.
"""

from __future__ import annotations

import random
import time
from typing import Any, NamedTuple

from gputui.probe.sender import Sender, StepValues
from gputui.probe.steps.clock import Stamp, StepClock
from gputui.protocol.facts import Facts
from gputui.protocol.logged import SeriesName, optimizer_loss
from gputui.protocol.series import StepSeries

WARMUP_STEPS = 2
_COPY_EVERY_S = 0.15
_LONG_STEP_S = 0.04
"""Timing the phases costs more than the rest, so shorter steps get it about as often as values are copied."""
_ALWAYS_DETAILED_STEPS = 30
_MEAN_OVER_STEPS = 50


class _Turn(NamedTuple):
    number: int
    losses: list[Any]
    alone: bool


class _Update(NamedTuple):
    stamp: Stamp
    unix_time: float


class StepTracker:
    def __init__(self, sender: Sender, clock: StepClock, lead_in_ms: float) -> None:
        """`lead_in_ms` is how long the first step had been going when the clock was made."""
        self.clock = clock
        self.times_phases = False
        """Whether the phases of the step under way are being timed."""
        self.backward_passes = 0
        """How many there have been since the last update."""
        self.values: StepValues = {StepSeries.STEP_MS: lead_in_ms}
        """The values of the step under way that are already on the host."""
        self._sender = sender
        self._first_step = clock.steps
        self._losses: list[Any] = []
        """Those that wait for their update."""
        self._scalars: list[tuple[SeriesName, Any]] = []
        self._turns: dict[int, int] = {}
        """Each optimizer's number by its id, counted from 1 in the order of their first updates."""
        self._round: list[_Turn] = []
        """The turns that optimizers have had in the step under way."""
        self._last_turn: int | None = None
        """The number of the optimizer that ends a round, once that is known."""
        self._last_update: _Update | None = None
        self._copied_at = self._ended_at = self._mean_step_s = 0.0
        self._random = random.Random(0)  # Its own generator, so that the script's is left alone.

    @property
    def has_stepped(self) -> bool:
        return self.clock.steps > self._first_step

    @property
    def logging_step(self) -> int:
        """The step that a logged value goes to: the one under way after a backward pass, or else the last."""
        return self.clock.steps + 1 if self.backward_passes else max(self.clock.steps, 1)

    def add_backward(self, losses: list[Any]) -> None:
        self._losses += losses
        self.backward_passes += 1

    def replace_losses(self, losses: list[Any]) -> None:
        self._losses = losses

    def add_scalar(self, name: SeriesName, value: Any) -> None:
        self._scalars.append((name, value))

    def begin_update(self, optimizer: int) -> None:
        """Ends the step under way if this optimizer has had its turn in it."""
        turn = self._turns.get(optimizer)
        if any(taken.number == turn for taken in self._round):
            self._last_turn = self._round[-1].number
            self._end_step()

    def end_update(self, optimizer: int, alone: bool) -> None:
        """Gives the waiting losses to an optimizer. `alone` says that no other could still take a turn."""
        turn = self._turns.get(optimizer) or self._add_optimizer(optimizer, alone)
        self._round.append(_Turn(turn, self._losses, alone))
        self._losses, self.backward_passes = [], 0
        self._last_update = _Update(self.clock.now(), time.time())
        if alone or turn == self._last_turn:
            self._end_step()
        elif self._last_turn is None:
            # The step may turn out to have ended here, and later marks would then lie outside it.
            self.times_phases = False

    def finish(self, patience_s: float) -> None:
        """Sends all that is left, and waits so long for the device."""
        self._end_step()
        if self._losses:
            # Its update never came, so it is no step, but it may hold the NaN that ended the script.
            unfinished = [(StepSeries.UNFINISHED_LOSS, loss) for loss in self._losses]
            self.clock.annotate(max(self.clock.steps, 1), unfinished)
        self.clock.start_copy()
        deadline = time.monotonic() + patience_s
        while not (arrived := self.clock.send_arrived()) and time.monotonic() < deadline:
            time.sleep(0.005)
        if arrived:  # A profiler would wait for a device that is stuck.
            self.clock.close()

    def _add_optimizer(self, optimizer: int, alone: bool) -> int:
        if alone:
            self._turns = {}  # A script that trains one model after another starts afresh with each.
        self.values[StepSeries.WARMUP] = 1
        turn = self._turns[optimizer] = len(self._turns) + 1
        if turn > 1:
            self._sender.facts(Facts(channels={optimizer_loss(number): 1.0 for number in range(1, turn + 1)}))
        return turn

    def _end_step(self) -> None:
        if self._last_update is None:
            return
        end, ended_at = self._last_update
        values, scalars = self.values, self._scalars
        for turn in self._round:
            scalars += [(StepSeries.LOSS, loss) for loss in turn.losses]
            if len(self._turns) > 1 and not turn.alone:
                scalars += [(optimizer_loss(turn.number), loss) for loss in turn.losses]
        earlier_steps = self.clock.steps - self._first_step
        values[StepSeries.TIME] = ended_at
        if earlier_steps < WARMUP_STEPS:
            values[StepSeries.WARMUP] = 1
        self.clock.end_step(values, scalars, end)
        self.values, self._scalars, self._round, self._last_update = {}, [], [], None
        self._pace_the_costly_work(earlier_steps, ended_at)
        self.clock.send_arrived()

    def _pace_the_costly_work(self, earlier_steps: int, now: float) -> None:
        """Decides whether to copy the ended steps' values now, and whether to time the next step's phases."""
        if earlier_steps >= WARMUP_STEPS:
            step_s = now - self._ended_at
            self._mean_step_s += (step_s - self._mean_step_s) / min(earlier_steps, _MEAN_OVER_STEPS)
        self._ended_at = now
        every_step = earlier_steps < _ALWAYS_DETAILED_STEPS or self._mean_step_s >= _LONG_STEP_S
        # Sample at random: a fixed interval could miss a periodic wait.
        self.times_phases = (
            every_step
            or self._random.random() < self._mean_step_s / _COPY_EVERY_S
            or self.clock.profile_session is not None
        )
        if every_step or now - self._copied_at >= _COPY_EVERY_S:
            self._copied_at = now
            self.clock.start_copy()
