"""Placing readings on a step axis that only goes up, whatever the log's own counter does.

What moves the axis depends on which number is the loss (see choice.py). The states are:

1. undecided: readings with no plain loss are held back, in case one comes.
2. no loss: some name has come three times, or the log has ended, and none is the loss. Any metric moves it.
3. stand-in: likewise, but an average or the only named loss is taken as the loss.
4. plain: a plain training loss has come. Nothing else counts as the loss from then on.

The axis can only move down this list. A whole file is read again if its end shows that it chose too early.

Which step a reading gets, by its printed counter:

- none: the next step. Among lines that do count, such a loss is a summary, and is kept as an average.
- the same as before, in the same epoch: the same step. It is another rank's line, or a bar's redraw.
- higher: that number, plus the steps of the epochs before.
- lower, in a table and in no later epoch: that very step, since a table's rows need not be in order.
- lower, with a new epoch, on a bar, or back at its first value: a new epoch, so the offset grows.
- lower otherwise: the job has resumed from a checkpoint. The axis goes on by one until it catches up.

A reading with no training loss and no step time, such as a validation result, does not move the axis.
"""

import math

from gputui.logs.choice import Candidates, LossChoice
from gputui.logs.reading import AVERAGE_LOSS, TEST_LOSS, Reading
from gputui.logs.restarts import Restart
from gputui.protocol.limits import Drops, KeptNames
from gputui.protocol.logged import SeriesName, is_loss, must_be_finite, prefixed
from gputui.protocol.series import StepSeries

_MOST_HELD_BACK = 1_000
_LEAST_WHOLE_SECONDS = 5
"""A step time is taken from a clock that counts whole seconds only over so long a stretch."""

Values = dict[SeriesName, float]


class StepAxis:
    def __init__(self, choice: LossChoice | None, drops: Drops) -> None:
        """`choice` fixes the loss beforehand."""
        self.step = 0
        self.found = False
        """Whether there has been a loss, a step time or a metric."""
        self.choice = choice
        self.candidates = Candidates()
        self.chose_too_early = False
        self.restart = Restart()
        self.names: dict[SeriesName, None] = {}
        """Those of the series so far, in order."""
        self._kept = KeptNames(drops)
        self.is_fixed = choice is not None
        self._rows: dict[int, Values] = {}
        """The values that have not been taken yet, by step."""
        self._held_back: list[Reading] = []
        self._previous = Reading()
        """The last reading that moved the axis."""
        self._first_counter: int | None = None
        self._offset = 0
        """The steps of earlier epochs, for a counter that starts again with each."""
        self._reached = 0
        self._first_epoch: float | None = None
        self._epoch_step = 1
        self._clock: tuple[int, float] | None = None
        """A step, and the time that had elapsed by then."""
        self._has_validation = False
        self._at_this_step: Values = {}
        self._on_the_bar: Values = {}

    @property
    def epoch(self) -> tuple[int, int] | None:
        """The latest epoch, counted from 1, and its first step, if the log has shown how it counts."""
        epoch = self._previous.epoch
        if epoch is None or self._first_epoch not in (0, 1) or not 0 <= epoch < 2**31 or epoch % 1:
            return None
        return int(epoch + 1 - self._first_epoch), self._epoch_step

    def add(self, reading: Reading) -> None:
        values = reading.values
        is_timed = StepSeries.STEP_MS in values and reading.counter is not None
        if not (is_timed or reading.stand_ins or reading.has_metric or any(map(is_loss, values))):
            return
        self.candidates.note(reading)
        if StepSeries.LOSS in values or self.candidates.is_enough or len(self._held_back) > _MOST_HELD_BACK:
            self._choose()
        if self.choice is not None:
            self._place(reading)
        else:
            self._held_back.append(reading)

    def reach(self, counter: int) -> None:
        """Notes that the job has got so far, although it has logged nothing there."""
        self._reached = counter + self._offset

    def finish(self) -> None:
        """Uses what is still held back, if it has a step or an epoch, or is a validation loss."""
        if any(map(_is_no_setting, self._held_back)):
            self._choose()
        if self.found and self.step < self._reached < 2**53:
            self._store(self._reached, {StepSeries.PRINTED_STEP: float(self._reached - self._offset)})
        if not self.is_fixed and self.choice not in (None, self.candidates.best()):
            self.chose_too_early = True

    def take(self) -> dict[int, Values]:
        """The values that are new since the last call, by step."""
        rows, self._rows = self._rows, {}
        return rows

    def _choose(self) -> None:
        before = self.choice
        if self.is_fixed or (before and before.loss is StepSeries.LOSS):
            return
        best = self.candidates.best()
        if best == before or (before and before.loss and best.loss is not StepSeries.LOSS):
            return
        self.choice = best
        if before:
            self.chose_too_early = True
            if before.loss is None:
                self.step, self._offset, self._first_counter, self._previous = 0, 0, None, Reading()
        readings, self._held_back = self._held_back, []
        for reading in readings:
            if not self.candidates.is_a_setting(reading):
                self._place(reading)

    def _place(self, reading: Reading) -> None:
        values = self._with_the_loss(reading)
        if reading.redrawn and not reading.is_running_mean:
            values = self._new_on_the_bar(values)
        if StepSeries.VAL_LOSS in values:
            if reading.is_test and self._has_validation:
                values[TEST_LOSS] = values.pop(StepSeries.VAL_LOSS)
            self._has_validation = self._has_validation or not reading.is_test
        counted = reading.counter is not None
        has_no_loss = self.choice is not None and self.choice.loss is None
        is_a_result = reading.has_metric or any(map(is_loss, values))
        if StepSeries.LOSS in values and not counted:
            if self._first_counter is not None:
                values[AVERAGE_LOSS] = values.pop(StepSeries.LOSS)
            elif self.choice and self.choice.needs_a_counter and math.isfinite(values[StepSeries.LOSS]):
                return
        is_a_step = StepSeries.LOSS in values or (StepSeries.STEP_MS in values and counted)
        if is_a_step or (has_no_loss and is_a_result and values and self._is_a_new_step(reading, values)):
            self._place_as_a_step(reading, values)
        elif is_a_result and (self.step or _is_no_setting(reading) or _has_a_nan(values)):
            self._place_between_steps(reading, values)
        if reading.redrawn and reading.counter and reading.whole_epoch == self._previous.whole_epoch:
            self.reach(reading.counter)

    def _with_the_loss(self, reading: Reading) -> Values:
        values, chosen = dict(reading.values), self.choice.loss if self.choice else None
        if chosen is AVERAGE_LOSS:
            if AVERAGE_LOSS in reading.stand_ins:
                values[StepSeries.LOSS] = reading.stand_ins[AVERAGE_LOSS]
            return values
        if chosen and chosen is not StepSeries.LOSS:
            if StepSeries.LOSS in values:
                values[prefixed(StepSeries.LOSS)] = values.pop(StepSeries.LOSS)
            if chosen in values:
                values[StepSeries.LOSS] = values[chosen]
        if not math.isfinite(average := reading.stand_ins.get(AVERAGE_LOSS, 0)):
            values[AVERAGE_LOSS] = average  # It is not the loss, but its NaN must not be lost.
        return values

    def _is_a_new_step(self, reading: Reading, values: Values) -> bool:
        """With no loss to go by: a line that counts, or else one that repeats a name."""
        if reading.counter is not None:
            return True
        return self._first_counter is None and (
            not self.step or not self._at_this_step.keys().isdisjoint(values)
        )

    def _new_on_the_bar(self, values: Values) -> Values:
        """Leaves out what a bar only repeats. It goes on showing its last values, into the next epoch too."""
        # By repr, so that a NaN equals the NaN before it.
        changed = {name for name, value in values.items() if repr(self._on_the_bar.get(name)) != repr(value)}
        self._on_the_bar |= values
        if StepSeries.LOSS in changed:
            kept = changed | {name for name in values if not name.startswith("val")}
        else:
            kept = changed - {StepSeries.STEP_MS}
        return {name: value for name, value in values.items() if name in kept}

    def _place_as_a_step(self, reading: Reading, values: Values) -> None:
        self.found = True
        is_a_new_epoch, before = reading.whole_epoch != self._previous.whole_epoch, self.step
        self.restart.note(reading, before + 1)
        self._advance(reading)
        if is_a_new_epoch:
            self._epoch_step = max(self._offset, before) + 1
            self._first_epoch = reading.epoch if self._first_epoch is None else self._first_epoch
        if reading.counter is not None and reading.counter != self.step:
            values[StepSeries.PRINTED_STEP] = float(reading.counter)
        if reading.elapsed_s is not None and (step_ms := self._step_ms_by(reading.elapsed_s)):
            values.setdefault(StepSeries.STEP_MS, step_ms)
        if not reading.redrawn:
            # Of several ranks that print one step, the first is kept, unless another has a NaN.
            values = self._new_at_this_step(values)
        self._at_this_step |= values
        self._store(self.step, values)

    def _new_at_this_step(self, values: Values) -> Values:
        return {n: v for n, v in values.items() if n not in self._at_this_step or not math.isfinite(v)}

    def _step_ms_by(self, elapsed_s: float) -> float | None:
        """The mean time of the steps since the clock was last read."""
        step, then_s = self._clock or (self.step, math.inf)
        least_s = _LEAST_WHOLE_SECONDS if float(elapsed_s).is_integer() else 0
        if elapsed_s >= then_s and (self.step <= step or elapsed_s - then_s < least_s):
            return None
        self._clock = self.step, elapsed_s
        return 1000 * (elapsed_s - then_s) / (self.step - step) if elapsed_s > then_s else None

    def _place_between_steps(self, reading: Reading, values: Values) -> None:
        if StepSeries.VAL_LOSS in values:
            self.found = True
        counter = reading.counter
        if counter is not None and not reading.redrawn and counter > (self._previous.counter or 0):
            self._store(counter + self._offset, values)
            return
        if not (reading.redrawn or reading.from_table):
            # A summary of the epoch must not replace the last step's own accuracy.
            values = self._new_at_this_step(values)
        self._store(self.step or 1, values)
        if self.choice and self.choice.loss is None:
            self._at_this_step |= values

    def _advance(self, reading: Reading) -> None:
        """Moves `step` to where the reading belongs."""
        counter, previous = reading.counter, self._previous
        epoch, previous_epoch = reading.whole_epoch, previous.whole_epoch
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

    def _store(self, step: int, values: Values) -> None:
        """Adds values to a step. A NaN that is already there stays."""
        for name, value in values.items():
            if name not in self.names:
                if not (isinstance(name, StepSeries) or self._kept.admits(name)):
                    continue
                self.names[name] = None
            row = self._rows.setdefault(step, {})
            if math.isfinite(row.get(name, 0)):
                row[name] = value


def _has_a_nan(values: Values) -> bool:
    return any(must_be_finite(name) and not math.isfinite(value) for name, value in values.items())


def _is_no_setting(reading: Reading) -> bool:
    return reading.has_a_place or StepSeries.VAL_LOSS in reading.values
