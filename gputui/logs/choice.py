"""Which of a log's numbers is the training loss.

In this order: a plain loss; an average or an estimate of it; the only named loss. Among several named losses
with no total, such as a generator's and a discriminator's, none is.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from gputui import events
from gputui.errors import UsageError
from gputui.logs.reading import AVERAGE_LOSS, Reading
from gputui.protocol.logged import SeriesName, is_loss, words_of
from gputui.protocol.notices import Topic
from gputui.protocol.series import StepSeries

_ENOUGH_TO_CHOOSE = 3
_MOST_NAMES = 1_000
_MOST_LISTED = 6


class LossChoice(NamedTuple):
    loss: SeriesName | None
    """None if the log has no number that is known to be the loss."""
    needs_a_counter: bool = False
    """Whether a loss with no counter is known to be a setting or a summary, even before the first step."""


class Candidates:
    """Counts what could be the loss. A setting has no step and never changes, so it does not count."""

    def __init__(self) -> None:
        self.is_enough = False
        """Whether some name has come often enough to choose."""
        self._weights: Counter[SeriesName] = Counter()
        self._times: Counter[SeriesName] = Counter()
        self._latest: dict[SeriesName, float] = {}
        self._counted_losses = self._early_losses = 0

    def note(self, reading: Reading) -> None:
        if StepSeries.LOSS in reading.values:
            if reading.counter is not None:
                self._counted_losses += 1
            elif not self._counted_losses:
                self._early_losses += 1
            return
        for name, value in (reading.values | reading.stand_ins).items():
            if name not in self._times and len(self._times) > _MOST_NAMES and not is_loss(name):
                continue
            if value == self._latest.get(name) and not reading.has_a_place:
                continue
            self._latest[name] = value
            self._times[name] += 1
            if name in reading.stand_ins:
                self._weights[name] += 2 if reading.has_a_place else 1
            self.is_enough = self.is_enough or self._times[name] >= _ENOUGH_TO_CHOOSE

    def is_a_setting(self, reading: Reading) -> bool:
        values = reading.values | reading.stand_ins
        return not (reading.has_a_place or StepSeries.VAL_LOSS in values) and all(
            self._times[name] < 2 and math.isfinite(value) for name, value in values.items()
        )

    @property
    def stand_ins(self) -> list[SeriesName]:
        return [name for name, weight in self._weights.items() if weight > 1]

    def best(self) -> LossChoice:
        if self._counted_losses or self._early_losses:
            is_a_preamble = 0 < self._early_losses < min(self._counted_losses, _ENOUGH_TO_CHOOSE + 1)
            return LossChoice(StepSeries.LOSS, needs_a_counter=is_a_preamble)
        names = self.stand_ins
        if AVERAGE_LOSS in names:
            return LossChoice(AVERAGE_LOSS)
        return LossChoice(names[0] if len(names) == 1 else None)


def named(wanted: str, names: Iterable[str]) -> str | None:
    """The name that the user means, however its words are joined."""
    alike = [name for name in names if words_of(name) == words_of(wanted)]
    return wanted if wanted in alike else next(iter(alike), None)


def listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _MOST_LISTED} more" if len(every) > _MOST_LISTED else ""
    return ", ".join(every[:_MOST_LISTED]) + more


def no_loss(rivals: list[str], others: Iterable[str], option: str) -> events.Notice | None:
    """Says why a run has no loss, if one of its numbers could be it. `option` is how the user can choose."""
    others = [name for name in others if not isinstance(name, StepSeries) and not is_loss(name)]
    if rivals:
        words = f"gputui is not sure which number is the loss: the log has {listed(rivals)}, and no total."
    elif others:
        words = f"gputui is not sure which number is the loss, if any: the log has {listed(others)}."
    else:
        return None
    return events.Notice(t=time.time(), topic=Topic.UNKNOWN_LOSS, text=f"{words} Choose one with {option}.")


def no_such_loss(wanted: str, names: Iterable[str]) -> UsageError:
    names = sorted(map(str, names), key=lambda name: not is_loss(name))
    return UsageError(f"The log has no series '{wanted}' to take as the loss. It has {listed(names)}.")
