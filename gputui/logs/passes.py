"""Telling what an evaluation prints as it goes through its batches from what the training prints.

A pass is a run of lines that count up to one total, such as the drawings of a bar. Its states are:

1. open: it may be an evaluation, so its values are held back. That takes a label such as "Valid", or else
   a loss under the name that the training prints, beside a total that the training does not have.
2. batches: it has printed a line for most of its batches within one step, so it is an evaluation.
3. left out: likewise, but one has ended at this step already. This one is of other weights or other data.
4. ordinary: it cannot be an evaluation, or has gone on into a later step. Its values are taken as they are.

A pass that stays open has shown only some of its batches. Their mean is no result, so they are dropped.
"""

from typing import Literal, NamedTuple

from gputui.logs.pairs import Count, Pair
from gputui.protocol.logged import is_loss
from gputui.protocol.metric_names import is_held_out, meaning_of
from gputui.protocol.reporters import Reporter

_LEAST_SHARE = 0.8
_LEAST_UNLABELLED = 3
_MOST_HELD = 50_000
_MOST_KEPT = 100

_State = Literal["open", "batches", "left out", "ordinary"]


class PrintedLine(NamedTuple):
    step: int
    batch: Count
    """Where it stands among the batches of a pass."""
    pairs: list[Pair]
    """Without those that a bar only repeats."""
    repeated: list[Pair]
    split: str | None = None
    """What the label of its bar names, or any word of another line."""
    is_a_bar: bool = False

    @property
    def has_values(self) -> bool:
        return bool(self.pairs or self.repeated)

    @property
    def is_an_evaluations_bar(self) -> bool:
        return self.is_a_bar and self.split in ("val", "test")


class Value(NamedTuple):
    step: int
    by: Reporter
    pair: Pair


class _Pass:
    def __init__(self, step: int) -> None:
        self.step, self.at = step, 0
        self.state: _State = "open"
        self.lines_with_values = 0
        self.held: list[Value] = []


class PassSorter:
    def __init__(self) -> None:
        self._passes: dict[int, _Pass] = {}
        """The latest for each total, as bars may be nested."""
        self._training_totals: set[int] = set()
        self._training_losses: set[str] = set()
        self._evaluated_at: dict[str, int] = {}
        """By the name of an evaluation's first metric, the step of the latest."""

    def sort(self, line: PrintedLine) -> list[Value]:
        """Takes a line, and returns the values whose kind is known now."""
        total = line.batch.total or 0
        current = self._pass_of(line, line.batch.at, total)
        current.held += [value_of(line.step, pair) for pair in line.pairs] + _equal_batches(line, current)
        has_moved, current.at = line.batch.at != current.at, line.batch.at
        current.lines_with_values += line.has_values
        if line.step != current.step:
            # An evaluation's bar that is only drawn again has not gone on.
            if has_moved or not line.is_an_evaluations_bar:
                current.state = "ordinary"
                self._note_training(line, total)
        elif current.state == "open" and current.held:
            current.state = self._state_of(current, line, total)
        if current.state == "open":
            return []
        values, current.held = current.held, []
        if current.state == "batches":
            return [_of_a_batch(one, line.split or "val") for one in values]
        return values if current.state == "ordinary" else []

    def _pass_of(self, line: PrintedLine, at: int, total: int) -> _Pass:
        """The line may start one. A new bar is drawn once before it has values."""
        current = self._passes.get(total)
        if current is None or at < current.at or (at == 0 and not line.has_values):
            if len(self._passes) >= _MOST_KEPT:
                self._passes.clear()
            current = self._passes[total] = _Pass(line.step)
        return current

    def _note_training(self, line: PrintedLine, total: int) -> None:
        losses = [pair.name for pair in line.pairs if is_loss(pair.name)]
        if losses and max(len(self._training_totals), len(self._training_losses)) < _MOST_KEPT:
            self._training_totals.add(total)
            self._training_losses.update(losses)

    def _state_of(self, current: _Pass, line: PrintedLine, total: int) -> _State:
        first = current.held[0].pair
        if first.is_running_mean:
            return "ordinary" if self._claim(first.name, line.step) else "left out"
        if not self._may_evaluate(current, line, total) or len(current.held) > _MOST_HELD:
            return "ordinary"
        if current.lines_with_values == 1 and current.at == total:  # It is the result, on a full bar.
            return "ordinary"
        if current.lines_with_values < _LEAST_SHARE * total:
            return "open"
        return "batches" if self._claim(_under(line.split or "val", first.name), line.step) else "left out"

    def _may_evaluate(self, current: _Pass, line: PrintedLine, total: int) -> bool:
        if line.split:
            return line.is_an_evaluations_bar
        has_the_loss = any(one.pair.name in self._training_losses for one in current.held)
        return has_the_loss and total >= _LEAST_UNLABELLED and total not in self._training_totals

    def _claim(self, name: str, step: int) -> bool:
        """Notes an evaluation, and says whether it is the first of its name at this step."""
        is_the_first = self._evaluated_at.get(name) != step
        if name in self._evaluated_at or len(self._evaluated_at) < _MOST_KEPT:
            self._evaluated_at[name] = step
        return is_the_first


def value_of(step: int, pair: Pair) -> Value:
    """A printed value as it is, where it is not known to be a single batch's."""
    return Value(step, Reporter.PRINTED_MEANS if pair.is_running_mean else Reporter.PRINTED, pair)


def _equal_batches(line: PrintedLine, current: _Pass) -> list[Value]:
    """Two batches in a row often have the same accuracy, and then a bar's repeated value is a new one.

    tqdm draws new values under the count that it last drew, and old ones when it moves the count or ends.
    """
    has_new_values = line.step == current.step and current.at == line.batch.at != line.batch.total
    if not (line.is_an_evaluations_bar and has_new_values):
        return []
    return [Value(line.step, Reporter.PRINTED, pair) for pair in line.repeated if not is_loss(pair.name)]


def _of_a_batch(one: Value, split: str) -> Value:
    """What is named as the training's, or is its learning rate, is only shown beside the batches."""
    if not meaning_of(one.pair.name).isdisjoint(("train", "lr")):
        return one
    return Value(one.step, Reporter.PRINTED_BATCHES, one.pair._replace(name=_under(split, one.pair.name)))


def _under(split: str, name: str) -> str:
    return name if is_held_out(name) else f"{split}_{name}"
