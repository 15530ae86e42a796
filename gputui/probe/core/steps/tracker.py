"""Turning optimizer updates, each with the losses that were backpropagated for it, into steps.

A step's loss is the sum of those losses. Where optimizers take turns, a step is one round of them.

The tracker is in one of two states:

- idle: a step has just ended. An update leads to idle if it ends the step, and otherwise to mid-round.
- mid-round (`_last_update` is set): an optimizer has had its turn, and another may follow in the same step.

An update ends the step if its optimizer is the only one, or is known to be the last of a round: see
rounds.py.
"""

from __future__ import annotations

import math
import random
import sys
import time
from collections.abc import Callable
from functools import cache
from itertools import chain

from gputui.probe.core.steps.clock import StepClock
from gputui.probe.core.steps.loss_buffer import SLOTS
from gputui.probe.core.steps.readout import Scalar, Stamp
from gputui.probe.core.steps.rounds import Rounds
from gputui.probe.transport.sender import Sender, StepValues
from gputui.protocol.facts import Facts
from gputui.protocol.logged import UNCOUNTED_LOSS, SeriesName, optimizer_loss
from gputui.protocol.series import StepSeries

WARMUP_STEPS = 2
COPY_EVERY_S = 0.3
LONG_STEP_S = 0.04
_PHASES_EVERY_S = 1.0
"""Timing the phases costs more than all the rest, so steps that are not long get it only about so often."""
_PHASES_WITH_A_LOADER_EVERY_S = 0.15
"""The waits for data come in bursts, and their mean takes more samples than a median does."""
_ALWAYS_DETAILED_STEPS = 30
_MEAN_OVER_STEPS = 50
_LOSS = StepSeries.LOSS  # Looking up an enum's member is slow.
_loss_name = cache(optimizer_loss)


Moment = tuple[Stamp, float]
"""A point in the device's work, and the Unix time at which the host was there."""


def _comes_true(condition: Callable[[], bool], patience_s: float) -> bool:
    deadline = time.monotonic() + patience_s
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return holds


class StepTracker:
    def __init__(self, sender: Sender, clock: StepClock, lead_in_ms: float) -> None:
        """`lead_in_ms` is how long the first step had been going when the clock was made."""
        self.clock = clock
        self.times_phases = False
        """Whether the phases of the step under way are being timed."""
        self.wants_phases = True
        """False in a run that wants only its losses and its step times, at the least cost."""
        self.long_step_s = LONG_STEP_S
        """Steps that take so long each have their phases timed."""
        self.is_paced = True
        """False while the fast path takes the steps, and itself decides when their values are copied."""
        self.has_loader = False
        self.next_timed_step = 0
        self.copy_due_at = 0.0
        self.has_stepped = False
        self.losses_are_shares = False
        """Whether a loss is only this rank's share, which the reader adds to the other ranks'."""
        self.values: StepValues = {StepSeries.STEP_MS: lead_in_ms}
        """The values of the step under way that are already on the host."""
        self._sender = sender
        self._first_step = clock.steps
        self._scalars: list[tuple[SeriesName, Scalar]] = []
        self._rounds = Rounds()
        self._last_update: Moment | None = None
        self._ended_at = self._mean_step_s = 0.0
        self._paced_steps = -1
        self._random = random.Random(0)  # Its own generator, so that the script's is left alone.

    @property
    def is_mid_round(self) -> bool:
        return self._last_update is not None

    @property
    def has_several_optimizers(self) -> bool:
        return len(self._rounds.numbers) > 1

    def check_only(self, losses: list[Scalar]) -> None:
        """Checks losses for NaN that are no part of any step's."""
        if losses:
            self.clock.annotate(self.clock.steps + 1, [(UNCOUNTED_LOSS, loss) for loss in losses])

    def add_scalar(self, name: SeriesName, value: Scalar) -> None:
        self._scalars.append((name, value))

    def begin_update(self, optimizer: int) -> None:
        """Ends the step under way if this optimizer has had its turn in it."""
        number = self._rounds.numbers.get(optimizer)
        if number and self._last_update and self._rounds.has_had_its_turns(number):
            self.end_round()

    def end_update(self, optimizer: int, losses: list[Scalar], alone: bool, at: Moment | None = None) -> None:
        """Gives an optimizer its turn, now or `at` a past moment. `alone` says that no other can follow."""
        at = at or (self.clock.now(), time.time())
        rounds = self._rounds
        if alone and optimizer not in rounds.numbers:
            self.end_round()  # The optimizers of a round that is under way are gone.
        number = rounds.numbers.get(optimizer) or self._add_optimizer(optimizer, alone)
        if alone and not rounds.is_under_way:
            self._end_step(losses, *at)
            return
        rounds.add_turn(number, losses)
        self._last_update = at
        if alone or number == rounds.last:
            self.end_round()
        elif rounds.last is None:
            # The step may turn out to have ended here, and later marks would then lie outside it.
            self.times_phases = False

    def end_round(self) -> None:
        """Ends the step at its last update, if it has had one."""
        if self._last_update is None:
            return
        turns = self._rounds.end()
        update, self._last_update = self._last_update, None
        self._scalars += self._own_losses(turns)
        self._end_step(list(chain(*turns.values())), *update)

    def _own_losses(self, turns: dict[int, list[Scalar]]) -> list[tuple[SeriesName, Scalar]]:
        if len(self._rounds.numbers) < 2 or self.losses_are_shares:
            return []
        return [(_loss_name(number), loss) for number, losses in turns.items() for loss in losses]

    def finish(self, unfinished: list[Scalar], patience_s: float) -> bool:
        """Sends all that is left, and waits so long for the device. Says whether everything has arrived."""
        if self._rounds.is_only_a_tail and self._rounds.last and not self.losses_are_shares:
            self._last_update = None
            self.clock.annotate(self.clock.steps, self._own_losses(self._rounds.end()))
        self.end_round()
        self.clock.end_marks()
        if unfinished:
            # Their update never came, so they are no step, but they may hold the NaN that ended the script.
            scalars = [(StepSeries.UNFINISHED_LOSS, loss) for loss in unfinished]
            self.clock.annotate(max(self.clock.steps, 1), scalars)
        self.clock.start_copy()
        arrived = _comes_true(self.clock.send_arrived, patience_s)
        if arrived:  # A profiler would wait for a device that is stuck.
            self.clock.close()
        return arrived

    def device_catches_up(self, patience_s: float) -> bool:
        """Whether all the work that is queued gets done in time. A collective may never end."""
        stamp = self.clock.now()
        return isinstance(stamp, float) or _comes_true(stamp.query, patience_s)

    def _add_optimizer(self, optimizer: int, alone: bool) -> int:
        if alone:
            self._rounds.start_afresh()  # The script trains one model after another.
        self.values[StepSeries.WARMUP] = 1
        turn = self._rounds.numbers[optimizer] = len(self._rounds.numbers) + 1
        if turn > 1 and self._sender.sends_steps:
            self._sender.facts(Facts(channels={optimizer_loss(number): 1.0 for number in range(1, turn + 1)}))
        return turn

    def _end_step(self, losses: list[Scalar], end: Stamp, ended_at: float) -> None:
        values, self.values = self.values, {}
        scalars, self._scalars = self._scalars, []
        name = StepSeries.LOSS_SHARE if self.losses_are_shares else _LOSS
        for loss in losses:
            scalars.append((name, loss))
        self.has_stepped = True
        earlier_steps = self.clock.steps - self._first_step
        if earlier_steps < WARMUP_STEPS:
            values[StepSeries.WARMUP] = 1
        self.clock.end_step(values, scalars, end, ended_at)
        if self.is_paced:
            self._pace_the_costly_work(earlier_steps, ended_at)
        self.clock.send_arrived()

    def _pace_the_costly_work(self, earlier_steps: int, now: float) -> None:
        """Decides whether to copy the ended steps' values now, and whether to time the next step's phases."""
        clock, new_steps = self.clock, earlier_steps - self._paced_steps
        if earlier_steps >= WARMUP_STEPS:
            step_s = (now - self._ended_at) / new_steps
            weight = min(new_steps / min(earlier_steps, _MEAN_OVER_STEPS), 1)
            self._mean_step_s += (step_s - self._mean_step_s) * weight
        self._ended_at, self._paced_steps = now, earlier_steps
        every_step = earlier_steps < _ALWAYS_DETAILED_STEPS or self._mean_step_s >= self.long_step_s
        if not self.wants_phases:
            every_step = False
            self.next_timed_step = sys.maxsize
        elif every_step or clock.is_profiled:
            self.next_timed_step = clock.steps + 1
        elif self.next_timed_step <= clock.steps:
            self.next_timed_step = clock.steps + self._steps_to_the_next_sample()
        self.times_phases = self.next_timed_step == clock.steps + 1
        slots_are_low = clock.slots and clock.slots.written - clock.slots.copied >= SLOTS // 4
        if every_step or now >= self.copy_due_at or slots_are_low:
            self.copy_due_at = now + COPY_EVERY_S
            clock.start_copy()

    def _steps_to_the_next_sample(self) -> int:
        """Each step has the same chance of being next: a fixed interval could miss a periodic wait."""
        every_s = _PHASES_WITH_A_LOADER_EVERY_S if self.has_loader else _PHASES_EVERY_S
        chance = max(self._mean_step_s, 1e-5) / every_s
        return 1 + int(math.log1p(-self._random.random()) / math.log1p(-chance))
