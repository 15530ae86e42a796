"""Telling the lines that show training at work from the rest of a log."""

import re
from collections import Counter
from typing import NamedTuple

from gputui.logs.reading import Reading
from gputui.logs.text import TextReader
from gputui.protocol.series import StepSeries

_PROMISING = re.compile(r"loss|step|iter", re.IGNORECASE)
_TABLE_ROW = re.compile(r"[\s|]*\d[\d/]*([\s,;|]+[-+]?\d[\d.:e+%G-]*)*[\s,;|]+[-+]?\d+\.\d+")
_BAR = re.compile(r"(?P<label>.*?)\s*(?:\d+%\|[^|]*\|\s*(?P<at>\d+)/(?P<of>\d+)|(?P<count>\d+)it) \[")
_WORD = re.compile(r"[A-Za-z_]{3,}")
_A_DICTS_LOSS = re.compile(r"['\"]loss['\"]:")
_TRAINERS_END = ("train_runtime",)


class ProgressLine(NamedTuple):
    position: int
    """The number of its line."""
    form: tuple[str, ...]
    """Its first words, which the lines of one print statement share."""
    is_training: bool
    """False if it has only a validation loss."""
    counter: int | None
    is_last: bool
    """Whether it has reached the total that it states."""
    bar: tuple[str, str] | None = None
    """The label and the count, if it is a progress bar's."""


def progress_in(position: int, line: str, pattern: re.Pattern[str] | None) -> ProgressLine | None:
    if "train_runtime" in line and not _A_DICTS_LOSS.search(line):
        return ProgressLine(position, _TRAINERS_END, True, None, True)
    reading = TextReader().read(line) if _PROMISING.search(line) else None
    is_own = bool(_TABLE_ROW.match(line) or (pattern and pattern.search(line)))
    is_training = is_own or bool(not pattern and reading and _shows_training(reading))
    if not (is_training or (not pattern and reading and StepSeries.VAL_LOSS in reading.values)):
        return None
    form = tuple(_WORD.findall(line)[:4])
    if bar := _BAR.match(line):
        count = bar["at"] or bar["count"]
        return ProgressLine(position, form, is_training, None, count == bar["of"], (bar["label"], count))
    counter, total = (reading.counter, reading.total) if reading else (None, None)
    return ProgressLine(position, form, is_training, counter, counter is not None and counter == total)


def _shows_training(reading: Reading) -> bool:
    has_a_step_time = StepSeries.STEP_MS in reading.values and reading.counter is not None
    return has_a_step_time or StepSeries.LOSS in reading.values or reading.weak_loss is not None


def routine_steps(progress: list[ProgressLine]) -> list[ProgressLine]:
    """The lines that the training loop prints again and again, as against a summary or a handler's note."""
    training = [one for one in progress if one.is_training] or progress
    counts = Counter(one.form for one in training)
    most = max(counts.values(), default=0)
    # Every rank may print a handler's note, so a form must be common beside the commonest.
    least = 1 if most == 1 else max(2, min(most // 10, 20))
    return [one for one in training if counts[one.form] >= least or one.bar or one.form == _TRAINERS_END]


def last_survived(progress: list[ProgressLine]) -> int:
    """The number of the line before which every error was followed by more training, or -1.

    A progress bar is drawn once more as its program dies, so it has to move twice, or to fill up, to count.
    """
    places: set[tuple[str, str]] = set()
    for index in reversed(range(len(progress))):
        one, before = progress[index], progress[index - 1] if index else None
        if one.bar is None or (one.is_last and before and before.bar != one.bar):
            return one.position
        places.add(one.bar)
        if len(places) > 2:
            return one.position
    return -1
