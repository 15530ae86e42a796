"""Turning backward passes and optimizer updates into steps.

A step ends at the first update after a backward pass, and its loss is the sum of what was backpropagated.
Where optimizers take turns, each with a loss of its own, a step is one round of them.
"""

from __future__ import annotations

import time
from typing import Any

from gputui.probe.clock import Stamp, StepClock
from gputui.probe.sender import Sender

WARMUP_STEPS = 2
_DETAILED_EVERY_S = 0.04
"""Phases and memory cost more than the rest, so short steps get them only this often."""
_ALWAYS_DETAILED_STEPS = 10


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
        self._detailed_at = 0.0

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
        self.detailed = done < _ALWAYS_DETAILED_STEPS or now - self._detailed_at >= _DETAILED_EVERY_S
        if self.detailed or clock.session:
            self.detailed, self._detailed_at = True, now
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
