"""The total that a log states, in steps or in epochs, and whether it stops short of that."""

import re
from typing import Any

from gputui.logs.length import StatedLength
from gputui.logs.reading import Reading
from gputui.logs.text import is_closing_average, is_rich_bar
from gputui.protocol.series import StepSeries

_EPOCH = re.compile(r"\bepoch\W{0,3}(\d{1,9})(?: ?/ ?| of )(\d{1,9})\b", re.IGNORECASE)
_AN_EPOCH = re.compile(r"\bep(och)?(?![a-z])", re.IGNORECASE)
ENDED_ON_PURPOSE = re.compile(
    r"train_runtime(?!.*train_tokens_per_second)|train_steps_per_second"
    r"|early[ _-]?stop(ped|ping)?\b(?!\W*(patience|counter|=|: *(true|false|none|\d)))"
    r"|stop(ped|ping) early|Signaling Trainer to stop|fit. stopped"
    r"|training (is |has )?(complete|finished|done|ended)|finished training"
    r"|(no improvement|not improved?|patience|target|budget).{0,80}\bstopping"
    r"|exiting program after|(?<!not )\bconverged\b",
    re.IGNORECASE,
)
_SKIP = re.compile(r"\bskipp(ing|ed) (th(e|is) )?(batch|step|update)\b(?! ?[:=])", re.IGNORECASE)
_WORTH_A_LOOK = re.compile(r"epoch|\bep\b|stop|train|exiting|converged|skip|Total optim", re.IGNORECASE)
_LEAST_BAR_CHARS = 30
_LEAST_LINES_WITHOUT_A_LOSS = 3
_LEAST_LOSSES = 12
"""A script may print each of its first ten losses, and few after them."""
_ANNOUNCED = re.compile(r"Total optimization steps = (\d[\d,]{0,15})")


class _Count:
    def __init__(self, unit: str) -> None:
        self.is_exact = False
        self._unit = unit
        self._at: int | None = None
        self._total = self._stride = 0
        self._counts_from_zero = False

    def note(self, at: int, total: int) -> None:
        self._counts_from_zero = self._counts_from_zero or at == 0
        self._stride = max(self._stride, at - self._at) if self._at is not None else 0
        self._at, self._total = at, total

    def shortfall(self) -> str | None:
        """A log that has a line only now and then need not have one for its last step."""
        if self._at is None:
            return None
        last = self._total - 1 if self._counts_from_zero else self._total
        stride = 1 if self.is_exact else self._stride or self._at
        # Steps 1, 11, ... 91 of 100 are complete, and so are 10, 20, ... 90 if they count from 0.
        may_count_from_zero = stride > 1 and self._at % stride == 0 and self._at + stride == self._total
        is_short = stride > 0 and self._at + stride <= last and not may_count_from_zero
        return f"{self._unit} {self._at:,} of {self._total:,}" if is_short else None


class LossGaps:
    """Notices a loss that is no longer printed while the steps still are, as where a NaN is left out."""

    def __init__(self) -> None:
        self._counter: int | None = None
        """That of the last line, while it is known to be the loop's that printed the losses."""
        self._losses = self._lines_since = self._most_lines_between = 0

    def note(self, reading: Reading) -> None:
        if StepSeries.LOSS in reading.values or reading.stand_ins:
            self._most_lines_between = max(self._most_lines_between, self._lines_since)
            self._counter, self._lines_since = reading.counter, 0
            self._losses += 1
        elif self._counter is not None and reading.counter is not None:
            self._lines_since += reading.counter > self._counter
            # A count that starts again is another loop's, such as one that draws samples.
            self._counter = reading.counter if reading.counter >= self._counter else None

    @property
    def lines_at_the_end(self) -> int:
        """The lines for steps after the last loss, if they are far more than ever lay between two losses."""
        is_unusual = self._lines_since >= 2 * self._most_lines_between + _LEAST_LINES_WITHOUT_A_LOSS
        return self._lines_since if is_unusual and self._losses >= _LEAST_LOSSES else 0


class Totals:
    def __init__(self) -> None:
        self._steps, self._epochs = _Count("step"), _Count("epoch")
        self.length, self.loss_gaps = StatedLength(), LossGaps()
        self._has_ended = False
        self.mentions_epochs = False
        self.skips_at_the_end = 0
        """The lines since the last loss that say a batch or a step was skipped."""

    def note_line(self, line: str) -> None:
        if (
            len(line) > _LEAST_BAR_CHARS and line.isspace()
        ):  # tqdm wipes a bar that is over, with leave=False.
            self._steps = _Count("step")
        if not _WORTH_A_LOOK.search(line):
            return
        self.mentions_epochs = self.mentions_epochs or _AN_EPOCH.search(line) is not None
        if ENDED_ON_PURPOSE.search(line):
            self._has_ended = True
        elif _SKIP.search(line):
            self.skips_at_the_end += 1
        elif (epoch := _EPOCH.search(line)) and not is_rich_bar(line):
            self.note_epoch(int(epoch[1]), int(epoch[2]))
        elif announced := _ANNOUNCED.search(line):
            self.length.stated_steps = int(announced[1].replace(",", ""))

    def note_epoch(self, at: int, total: int) -> None:
        self._epochs.note(at, total)
        self.length.note_epoch(at, total)

    def note_reading(self, reading: Reading) -> None:
        """Takes a line that has a training loss or a step time."""
        self.skips_at_the_end = 0
        self.length.note(reading)
        self.loss_gaps.note(reading)
        if reading.counter is not None and reading.total:
            self._steps.note(reading.counter, reading.total)
        if not reading.redrawn:
            self._has_ended = False

    def note_exactly(self, at: int, total: int) -> None:
        """Takes a count of steps that is known to be the last."""
        self._steps = _Count("step")
        self._steps.note(at, total)
        self._steps.is_exact = True

    def note_trainer_state(self, state: dict[str, Any]) -> None:
        at, total = state.get("global_step"), state.get("max_steps")
        if isinstance(at, int) and isinstance(total, int):
            self.note_exactly(at, total)
            self.length.stated_steps = total
        self._has_ended = any(is_closing_average(repr(row)) for row in state["log_history"][-20:])

    def shortfall(self) -> str | None:
        """Where the log stops, such as "step 20 of 1,000", if that is short of its end."""
        return None if self._has_ended else self._epochs.shortfall() or self._steps.shortfall()
