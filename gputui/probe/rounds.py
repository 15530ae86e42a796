"""Turning backward passes and optimizer updates into steps.

A step ends at the first update after a backward pass, and its loss is the sum of what was backpropagated.
Where optimizers take turns, each with a loss of its own, a step is one round of them.
"""

from __future__ import annotations

import random
import time
from typing import Any

from gputui.probe.clock import Stamp, StepClock
from gputui.probe.sender import Sender

WARMUP_STEPS = 2
_SHIP_EVERY_S = 0.15
_LONG_STEP_S = 0.04
"""Phases cost more than the rest, so shorter steps get them only about as often as values are shipped."""
_ALWAYS_DETAILED_STEPS = 30


class Rounds:
    def __init__(self, sender: Sender, clock: StepClock, lead_in_ms: float) -> None:
        self.clock = clock
        self.detailed = False
        """Whether the phases of the step under way are being timed."""
        self.backward_passes = 0
        """Since the last update."""
        self.values: dict[str, float] = {"step_ms": lead_in_ms}
        self._sender = sender
        self._first_step = clock.steps
        self._losses: list[Any] = []
        self._scalars: list[tuple[str, Any]] = []
        self._turns: dict[int, int] = {}
        """Each optimizer's number, in the order of their first updates."""
        self._in_round: list[int] = []
        self._closer: int | None = None
        self._held: tuple[Stamp, float] | None = None
        self._shipped_at = self._ended_at = self._mean_step_s = 0.0
        self._lot = random.Random(0).random
        """A generator of its own, so that the script's is left alone."""

    def add_backward(self, losses: list[Any]) -> None:
        self._losses += losses
        self.backward_passes += 1

    def replace_losses(self, losses: list[Any]) -> None:
        self._losses = losses

    @property
    def has_stepped(self) -> bool:
        return self.clock.steps > self._first_step

    def add_scalar(self, name: str, value: Any) -> None:
        self._scalars.append((name, value))

    def begin_update(self, optimizer: int) -> None:
        """An optimizer that comes again shows where the round ended."""
        if self._turns.get(optimizer) in self._in_round:
            self._closer = self._in_round[-1]
            self.end_round()

    def end_update(self, optimizer: int, alone: bool) -> None:
        """`alone` says that no other optimizer could still take a turn."""
        turn = self._turns.get(optimizer)
        if turn is None:
            # A script that trains one model after another starts afresh with each.
            self._turns = {} if alone else self._turns
            self.values["warmup"] = 1
            turn = self._turns[optimizer] = len(self._turns) + 1
            if turn > 1:
                self._sender.facts(channels={f"loss_{number}": 1.0 for number in range(1, turn + 1)})
        for loss in self._losses:
            self._scalars.append(("loss", loss))
            if not alone:
                self._scalars.append((f"loss_{turn}", loss))
        self._losses, self.backward_passes = [], 0
        self._in_round.append(turn)
        self._held = self.clock.now(), time.time()
        if alone or turn == self._closer:
            self.end_round()
        elif self._closer is None:
            self.detailed = False

    def end_round(self) -> None:
        if self._held is None:
            return
        clock, values, scalars = self.clock, self.values, self._scalars
        end, values["time"] = self._held
        if len(self._turns) < 2:
            scalars = [scalar for scalar in scalars if scalar[0] != "loss_1"]
        done = clock.steps - self._first_step
        if done < WARMUP_STEPS:
            values["warmup"] = 1
        now = values["time"]
        clock.end_step(values, scalars, end)
        self.values, self._scalars, self._in_round, self._held = {}, [], [], None
        if done >= WARMUP_STEPS:
            self._mean_step_s += (now - self._ended_at - self._mean_step_s) / min(done, 50)
        self._ended_at = now
        # By lot, as a fixed rhythm could miss a wait that comes every few steps.
        share = 1 if self._mean_step_s >= _LONG_STEP_S else self._mean_step_s / _SHIP_EVERY_S
        self.detailed = done < _ALWAYS_DETAILED_STEPS or self._lot() < share or clock.session is not None
        if done < _ALWAYS_DETAILED_STEPS or share == 1 or now - self._shipped_at >= _SHIP_EVERY_S:
            self._shipped_at = now
            clock.ship()
        clock.collect()

    def finish(self, patience_s: float) -> None:
        self.end_round()
        if self._losses:
            # Its update never came, so it is no step, but it may hold the NaN that ended the script.
            self.clock.annotate(
                max(self.clock.steps, 1), [("unfinished_loss", loss) for loss in self._losses]
            )
        self.clock.ship()
        deadline = time.monotonic() + patience_s
        while not (arrived := self.clock.collect()) and time.monotonic() < deadline:
            time.sleep(0.005)
        if arrived:  # A profiler would wait for a device that is stuck.
            self.clock.close()
