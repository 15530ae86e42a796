"""Placing readings on a step axis that only goes up, whatever the log's own counter does.

Which number is the loss. The axis starts undecided, and can only move down this list:

1. undecided: a weak loss (an average, an estimate or one part) is held back, in case a better one comes.
2. weak: three weak losses have come, or the log has ended. They stand in for the training loss.
3. strong: a plain training loss has come. Weak ones no longer count as the loss.

Which step a reading gets, by its printed counter:

- none: the next step. Among lines that do count, such a loss is a summary, and is kept as an average.
- the same as before, in the same epoch: the same step. It is another rank's line, or a bar's redraw.
- higher: that number, plus the steps of the epochs before.
- lower, in a table and in no later epoch: that very step, since a table's rows need not be in order.
- lower, with a new epoch, on a bar, or back at its first value: a new epoch, so the offset grows.
- lower otherwise: the job has resumed from a checkpoint. The axis goes on by one until it catches up.

A reading with no training loss and no step time, such as a validation result, does not move the axis.
Hugging Face's dicts have no counter, and wait until the progress bar says how far the job is.
"""

import math
from enum import Enum, auto

from gputui.logs.reading import Reading
from gputui.protocol.logged import LoggedName, SeriesName, is_loss
from gputui.protocol.series import StepSeries

AVERAGE_LOSS = LoggedName("average_loss")
_WEAK_BEFORE_USE = 3
_MAX_SERIES = 32
_ALWAYS_KEPT = (StepSeries.LOSS, StepSeries.VAL_LOSS, StepSeries.STEP_MS)

_Values = dict[SeriesName, float]


class _LossChoice(Enum):
    UNDECIDED = auto()
    WEAK = auto()
    STRONG = auto()


class StepAxis:
    def __init__(self) -> None:
        self.step = 0
        self.found = False
        """Whether there has been a loss or a step time."""
        self._rows: dict[int, _Values] = {}
        """The values that have not been taken yet, by step."""
        self._names: set[SeriesName] = set()
        self._choice = _LossChoice.UNDECIDED
        self._held_back: list[Reading] = []
        self._awaiting_count: list[Reading] = []
        self._previous = Reading()
        """The last reading that moved the axis."""
        self._first_counter: int | None = None
        self._offset = 0
        """The steps of earlier epochs, for a counter that starts again with each."""
        self._at_this_step: _Values = {}
        self._on_the_bar: _Values = {}

    def add(self, reading: Reading) -> None:
        if reading.awaits_count:
            self._awaiting_count.append(reading)
        elif StepSeries.LOSS in reading.values:
            self._choice, self._held_back = _LossChoice.STRONG, []
            self._place(reading)
        elif reading.weak_loss is None or self._choice is _LossChoice.STRONG:
            self._place(reading)
        elif self._choice is _LossChoice.WEAK:
            self._place_weak(reading)
        else:
            self._hold_back(reading)

    def spread_to(self, count: int | None, step_ms: float | None) -> None:
        """Places the waiting dicts evenly between the last step and the bar's count."""
        readings, self._awaiting_count = self._awaiting_count, []
        start, seen = self.step, 0
        losses = len([reading for reading in readings if StepSeries.LOSS in reading.values])
        for reading in readings:
            reading.awaits_count, reading.epoch = False, None
            if StepSeries.LOSS in reading.values:
                seen += 1
                reading.counter = max(round(start + ((count or 0) - start) * seen / losses), start + seen)
                if step_ms and seen == losses:
                    reading.values[StepSeries.STEP_MS] = step_ms
            self.add(reading)

    def finish(self) -> None:
        """At the end of the log, uses the weak losses after all, if they come with a step or an epoch."""
        if any(one.counter is not None or one.epoch is not None for one in self._held_back):
            self._use_weak_losses()

    def take(self) -> dict[int, _Values]:
        """The values that are new since the last call, by step."""
        rows, self._rows = self._rows, {}
        return rows

    def _hold_back(self, reading: Reading) -> None:
        self._held_back.append(reading)
        if StepSeries.VAL_LOSS in reading.values and len(self._held_back) == 1:
            self._store(self.step or 1, {StepSeries.VAL_LOSS: reading.values[StepSeries.VAL_LOSS]})
        if len(self._held_back) >= _WEAK_BEFORE_USE:
            self._use_weak_losses()

    def _use_weak_losses(self) -> None:
        readings, self._held_back, self._choice = self._held_back, [], _LossChoice.WEAK
        for reading in readings:
            self._place_weak(reading)

    def _place_weak(self, reading: Reading) -> None:
        assert reading.weak_loss is not None
        reading.values[StepSeries.LOSS] = reading.weak_loss
        self._place(reading)

    def _place(self, reading: Reading) -> None:
        values, weak_loss = reading.values, reading.weak_loss
        if weak_loss is not None and StepSeries.LOSS not in values and not math.isfinite(weak_loss):
            values[AVERAGE_LOSS] = weak_loss  # It is not the loss, but its NaN must not be lost.
        if reading.redrawn:
            values = self._new_on_the_bar(values)
        counted = reading.counter is not None
        if StepSeries.LOSS in values and not counted and self._first_counter is not None:
            values = {AVERAGE_LOSS if name is StepSeries.LOSS else name: v for name, v in values.items()}
        if StepSeries.LOSS in values or (StepSeries.STEP_MS in values and counted):
            self._place_as_a_step(reading, values)
        elif any(map(is_loss, values)) or (reading.from_table and self.found):
            self._place_between_steps(reading, values)

    def _new_on_the_bar(self, values: _Values) -> _Values:
        """Leaves out what a bar only repeats. It goes on showing its last values, into the next epoch too."""
        # By repr, so that a NaN equals the NaN before it.
        changed = {name for name, value in values.items() if repr(self._on_the_bar.get(name)) != repr(value)}
        self._on_the_bar |= values
        if StepSeries.LOSS in changed:
            kept = changed | {name for name in values if not name.startswith("val")}
        else:
            kept = changed - {StepSeries.STEP_MS}
        return {name: value for name, value in values.items() if name in kept}

    def _place_as_a_step(self, reading: Reading, values: _Values) -> None:
        self.found = True
        self._advance(reading)
        if reading.counter is not None and reading.counter != self.step:
            values = {**values, StepSeries.PRINTED_STEP: float(reading.counter)}
        if not reading.redrawn:
            # Of several ranks that print one step, the first is kept, unless another has a NaN.
            values = {n: v for n, v in values.items() if n not in self._at_this_step or not math.isfinite(v)}
        self._at_this_step |= values
        self._store(self.step, values)

    def _place_between_steps(self, reading: Reading, values: _Values) -> None:
        if StepSeries.VAL_LOSS in values:
            self.found = True
        counter = reading.counter
        if counter is not None and not reading.redrawn and counter > (self._previous.counter or 0):
            self._store(counter + self._offset, values)
        else:
            self._store(self.step or 1, values)

    def _advance(self, reading: Reading) -> None:
        """Moves `step` to where the reading belongs."""
        counter, previous = reading.counter, self._previous
        epoch, previous_epoch = _whole_epoch(reading), _whole_epoch(previous)
        self._previous = reading
        if counter is not None and counter == previous.counter and epoch == previous_epoch:
            return
        self._at_this_step = {}
        if counter is None:
            self.step += 1
            return
        if self._first_counter is None:
            self._first_counter = counter
        elif previous.counter is not None and counter <= previous.counter:
            if reading.from_table and (epoch or 0) <= (previous_epoch or 0):
                self.step = max(counter, 1)
                return
            if epoch != previous_epoch or counter <= self._first_counter or reading.redrawn:
                self._offset += max(previous.total or 0, previous.counter)
        self.step = max(counter + self._offset, self.step + 1)

    def _store(self, step: int, values: _Values) -> None:
        """Adds values to a step. A NaN that is already there stays."""
        for name in values:
            if len(self._names) < _MAX_SERIES or name in _ALWAYS_KEPT:
                self._names.add(name)
        row = self._rows.setdefault(step, {})
        for name, value in values.items():
            if name in self._names and math.isfinite(row.get(name, 0)):
                row[name] = value


def _whole_epoch(reading: Reading) -> int | None:
    return None if reading.epoch is None else math.floor(reading.epoch)
