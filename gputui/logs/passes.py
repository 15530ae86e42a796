"""Telling an evaluation's lines from the training's, where a script prints both alike and labels neither.

A pass over the training batches spans steps. One that counts through all its batches within a single step,
and prints a name that the training prints too, is an evaluation. That shows only at its end, so the values
of a pass are held back until it ends or the step moves on.
"""

from typing import NamedTuple

from gputui.logs.pairs import Count, Pair

_LEAST_BATCHES = 3
_MOST_HELD = 50_000
_MOST_NAMES = 100


class Sorted(NamedTuple):
    step: int
    pair: Pair
    is_of_an_evaluation: bool = False


class _Pass:
    def __init__(self, step: int, count: Count) -> None:
        self.step, self.total = step, count.total
        self.first = self.at = count.at
        self.is_an_evaluation = False


class PassSorter:
    def __init__(self) -> None:
        self._pass: _Pass | None = None
        self._held: list[Pair] = []
        self._names_in_training: set[str] = set()
        self._evaluated_at: int | None = None

    def sort(self, step: int, counts: list[Count], pairs: list[Pair]) -> list[Sorted]:
        """Takes a line, and returns the values that are now known to be of one kind or the other."""
        count = next((one for one in reversed(counts) if _counts_batches(one)), None)
        current = self._pass
        starts = count is not None and not (
            current and current.total == count.total and current.at <= count.at
        )
        found = self._release() if current and (starts or step != current.step) else []
        if count is None:
            return found + [Sorted(step, pair) for pair in pairs]
        if starts or current is None:
            current = self._pass = _Pass(step, count)
        current.at = count.at
        if step != current.step:
            if len(self._names_in_training) < _MOST_NAMES:
                self._names_in_training.update(pair.name for pair in pairs)
            return found + [Sorted(step, pair) for pair in pairs]
        found += [Sorted(step, pair) for pair in pairs if pair.name not in self._names_in_training]
        self._held += [pair for pair in pairs if pair.name in self._names_in_training]
        if current.first < current.at == current.total and self._held:
            return found + self._release_as_an_evaluation(current)
        return found + self._release() if len(self._held) > _MOST_HELD else found

    def _release(self) -> list[Sorted]:
        held, self._held = self._held, []
        return [Sorted(self._pass.step, pair) for pair in held] if self._pass else []

    def _release_as_an_evaluation(self, current: _Pass) -> list[Sorted]:
        """A second pass at one step is over other data, such as the test set, and is left out."""
        current.is_an_evaluation = current.is_an_evaluation or self._evaluated_at != current.step
        self._evaluated_at = current.step
        held = self._release()
        return [one._replace(is_of_an_evaluation=True) for one in held if current.is_an_evaluation]


def _counts_batches(count: Count) -> bool:
    return count.unit in ("bar", "batch", "") and (count.total or 0) >= _LEAST_BATCHES
