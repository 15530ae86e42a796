"""Finds what each speed-up adds to the others, by timing the job with and without it in turns.

Two fresh processes differ by up to 15%, and two stretches of one process by far less. So `tune` decides here,
and proves only its result in fresh runs. Like the other plans, it can be run on made-up times.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Collection, Generator

from gputui.protocol.speedups import SpeedUp
from gputui.speedups.choice.plan import Plan, no_faster
from gputui.speedups.choice.timing import StepTime
from gputui.speedups.switchboard import Switchboard

ORDER = (
    SpeedUp.COMPILE,
    SpeedUp.BF16,
    SpeedUp.TF32,
    SpeedUp.CHANNELS_LAST,
    SpeedUp.NO_CHECKPOINTING,
    SpeedUp.ATTENTION,
    SpeedUp.FUSED_OPTIMIZER,
    SpeedUp.REPLAY,
    SpeedUp.WORKERS,
    SpeedUp.CACHE_DATA,
)
"""Of two that do the same, the earlier is dropped. cuDNN keeps what `cudnn_benchmark` has found, so that one
cannot be paused."""
_NEED_OTHER_GRAPHS = frozenset(ORDER[: ORDER.index(SpeedUp.FUSED_OPTIMIZER)])
_SHORTEN_PAUSES = frozenset({SpeedUp.REPLAY, SpeedUp.WORKERS, SpeedUp.CACHE_DATA})
"""They also gain in evaluations and at the start of an epoch, which these stretches leave out."""
_OBVIOUS, _LEAST_GAIN, _CLEAR_LOSS = 0.5, 0.01, 0.1
_FEWEST_PAIRS, _MOST_PAIRS = 3, 10
_STANDARD_ERRORS = 3.0
"""With a look after each pair, one that does nothing gets through about once in a hundred times."""


class Weighing:
    def __init__(
        self,
        board: Switchboard,
        left_s: Callable[[], float],
        *,
        set_up_s: float,
        has_pauses: Callable[[], bool],
    ) -> None:
        """`set_up_s` is about what another set of graphs would take."""
        self.gains: dict[SpeedUp, float] = {}
        """Of those that have been kept or dropped on their times. The others stay, as `auto` keeps them."""
        self._board, self._left_s, self._set_up_s, self._has_pauses = board, left_s, set_up_s, has_pauses
        self._differences: list[float] = []
        """Between two like stretches in a row, as logarithms. They show the noise."""

    def plan(self, names: Collection[SpeedUp]) -> Plan:
        board = self._board
        for name in ORDER:
            needs_graphs = name in _NEED_OTHER_GRAPHS and SpeedUp.REPLAY in board.in_use
            has_time = self._left_s() > (self._set_up_s if needs_graphs else 0)
            if name in names and name in board.in_use - board.cannot_pause and has_time:
                if needs_graphs:
                    yield from self._time_without(name)  # It may hold steps that have no graph yet.
                yield from self._weigh(name)

    def _weigh(self, name: SpeedUp) -> Plan:
        pairs: list[tuple[StepTime, StepTime]] = []
        while self._left_s() > 0:
            without = yield from self._time_without(name)
            with_it = yield 0
            if pairs:
                before = zip(pairs[-1], (with_it, without))
                self._differences += [math.log(old.mean_ms / new.mean_ms) for old, new in before]
            pairs.append((with_it, without))
            gain = statistics.fmean(math.log(slow.mean_ms / fast.mean_ms) for fast, slow in pairs)
            does_gain = self._verdict(pairs, gain)
            if does_gain is None:
                continue
            may_gain_in_pauses = self._has_pauses() and name in _SHORTEN_PAUSES and gain > -_CLEAR_LOSS
            if does_gain or not may_gain_in_pauses:
                self.gains[name] = math.exp(gain)
                if not does_gain:
                    means = (functools.reduce(StepTime.pooled, side) for side in zip(*pairs))
                    self._board.drop(name, no_faster(*means))
            return

    def _verdict(self, pairs: list[tuple[StepTime, StepTime]], gain: float) -> bool | None:
        """Whether it gains, or None if that takes more pairs."""
        if all(with_it.beats(without, _OBVIOUS) for with_it, without in pairs):
            return True
        if len(pairs) > 1 and all(without.beats(with_it, _OBVIOUS) for with_it, without in pairs):
            return False
        if len(pairs) < _FEWEST_PAIRS:
            return None
        of_the_steps = [
            math.hypot(*(time.error_ms / time.mean_ms for time in pair)) for pair in pairs
        ]  # A few stretches may agree by chance.
        spread = max(_root_mean_square(self._differences), _root_mean_square(of_the_steps))
        margin = _STANDARD_ERRORS * (1 + 2 / len(self._differences)) * spread / math.sqrt(len(pairs))
        if gain > max(margin, _LEAST_GAIN):
            return True
        return False if gain < _LEAST_GAIN or len(pairs) == _MOST_PAIRS else None

    def _time_without(self, name: SpeedUp) -> Generator[float, StepTime, StepTime]:
        self._board.paused = {name}
        without = yield 0
        self._board.paused = set()
        return without


def _root_mean_square(values: list[float]) -> float:
    return math.sqrt(statistics.fmean(value**2 for value in values))
