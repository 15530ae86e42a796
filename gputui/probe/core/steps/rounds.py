"""Where optimizers take turns: which of their updates make up one round, and so one step.

An optimizer has one turn in a round. One that has sat out some rounds may make up for them, as SAC's actor
does, and its loss is then the mean of those turns. When an optimizer comes once too often, the round has
ended after the fact. That also shows which one is the last of a round, so that later rounds end on time.
"""

from __future__ import annotations

from itertools import chain

from gputui.probe.core.steps.readout import Scalar, times

_MOST_TO_MAKE_UP = 8
"""An optimizer that has sat out more rounds is starting a phase of its own."""


class Rounds:
    def __init__(self) -> None:
        self.numbers: dict[int, int] = {}
        """Each optimizer's number by its id, counted from 1 in the order of their first updates."""
        self.last: int | None = None
        """The number of the optimizer that ends a round, once that is known."""
        self._turns: dict[int, list[list[Scalar]]] = {}
        """By number, the losses of each turn in the round under way."""
        self._latest = 0
        """The number of the optimizer that has had the latest turn."""
        self._ended = 0
        self._latest_rounds: dict[int, int] = {}
        """By number, the latest ended round in which it had a turn. Rounds count from 1."""

    @property
    def is_under_way(self) -> bool:
        return bool(self._turns)

    @property
    def is_only_a_tail(self) -> bool:
        """Whether the round so far has only optimizers that sat out the one before, which ended too soon."""
        return bool(self._turns and self._ended) and all(map(self._sat_out, self._turns))

    def start_afresh(self) -> None:
        self.numbers, self._latest_rounds, self._ended = {}, {}, 0

    def has_had_its_turns(self, number: int) -> bool:
        """If so, the optimizer before it was the last of a round."""
        if number not in self._turns:
            return False
        missed = self._sat_out(number)
        if len(self._turns[number]) <= (missed if missed <= _MOST_TO_MAKE_UP else 0):
            return False
        self.last = self._latest
        return True

    def add_turn(self, number: int, losses: list[Scalar]) -> None:
        self._turns.setdefault(number, []).append(losses)
        self._latest = number

    def end(self) -> dict[int, list[Scalar]]:
        """By number, the losses that add up to each optimizer's."""
        turns, self._turns = self._turns, {}
        self._ended += 1
        losses: dict[int, list[Scalar]] = {}
        for number, own in turns.items():
            losses[number] = own[0] if len(own) == 1 else [times(loss, 1 / len(own)) for loss in chain(*own)]
            self._latest_rounds[number] = self._ended
        return losses

    def _sat_out(self, number: int) -> int:
        """How many rounds, just before this one."""
        return self._ended - self._latest_rounds.get(number, 0)
