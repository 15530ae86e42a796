"""Telling the lines that show training at work from the rest of a log."""

import re
from typing import NamedTuple

from gputui.logs.text import TextReader
from gputui.protocol.series import StepSeries

_PROMISING = re.compile(r"loss|step|iter", re.IGNORECASE)
_TABLE_ROW = re.compile(r"[\s|]*\d[\d/]*([\s,;|]+[-+]?\d[\d.:e+%G-]*)*[\s,;|]+[-+]?\d+\.\d+")
_BAR = re.compile(r"(?P<label>.*?)\s*(?:\d+%\|[^|]*\|\s*(?P<at>\d+)/(?P<of>\d+)|(?P<count>\d+)it) \[")


class ProgressLine(NamedTuple):
    position: int
    """The number of its line."""
    bar: tuple[str, str] | None
    """The label and the count, if it is a progress bar's."""
    is_full: bool


def progress_in(position: int, line: str, pattern: re.Pattern[str] | None) -> ProgressLine | None:
    if not (_TABLE_ROW.match(line) or (pattern.search(line) if pattern else _has_a_metric(line))):
        return None
    if bar := _BAR.match(line):
        is_full = bar["at"] is not None and bar["at"] == bar["of"]
        return ProgressLine(position, (bar["label"], bar["at"] or bar["count"]), is_full)
    return ProgressLine(position, None, False)


def _has_a_metric(line: str) -> bool:
    if "train_runtime" in line:
        return True
    reading = TextReader().read(line) if _PROMISING.search(line) else None
    if reading is None:
        return False
    shown = reading.values.keys()
    has_a_step_time = StepSeries.STEP_MS in shown and reading.counter is not None
    return (
        reading.weak_loss is not None
        or has_a_step_time
        or bool({StepSeries.LOSS, StepSeries.VAL_LOSS} & shown)
    )


def last_survived(progress: list[ProgressLine]) -> int:
    """The number of the line before which every error was followed by more training, or -1.

    A progress bar is drawn once more as its program dies, so it has to move twice, or to fill up, to count.
    """
    places: set[tuple[str, str]] = set()
    for index in reversed(range(len(progress))):
        one, before = progress[index], progress[index - 1] if index else None
        if one.bar is None or (one.is_full and before and before.bar != one.bar):
            return one.position
        places.add(one.bar)
        if len(places) > 2:
            return one.position
    return -1
