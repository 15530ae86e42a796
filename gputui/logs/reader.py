"""From the bytes of a log, as they come, to `steps` records."""

import codecs
import json
import re
import time
from collections.abc import Iterator
from typing import Any

from gputui import events
from gputui.encodings import encoding_of
from gputui.logs.fields import meaning
from gputui.logs.reading import Reading, from_fields
from gputui.logs.steps import StepAxis
from gputui.logs.tables import Table
from gputui.logs.text import TextReader, number, unreadable_loss
from gputui.logs.totals import Totals
from gputui.plaintext import plain
from gputui.protocol.logged import SeriesName
from gputui.protocol.notices import Topic
from gputui.protocol.series import StepSeries

MAX_LINE_CHARS = 4_000
_ROWS_IN_A_RECORD = 500
_MAX_COMPLAINTS = 3
_HOLD_DICTS_S = 0.5
_BREAK = re.compile(r"\r\n|[\r\n\x08]")
_FRAME_END = '.py", line '
_BOXED_SOURCE = re.compile(r"│ [ ❱]{2,}\d+ (│|\w+ = )")
_PROMISING = re.compile(r"loss|step|iter|it/s|s/it|epoch", re.IGNORECASE)


def ends_of(line: str) -> str:
    """A line, or both ends of a very long one. It is cut at spaces, so that no number is cut in two."""
    if len(line) <= MAX_LINE_CHARS:
        return line
    half = MAX_LINE_CHARS // 2
    return f"{line[:half].rpartition(' ')[0]} {line[1 - half :].split(' ', 1)[-1]}"


def _ends_a_step(row: dict[SeriesName, float]) -> bool:
    return StepSeries.LOSS in row or StepSeries.STEP_MS in row


class LogReader:
    def __init__(self, pattern: str | None = None) -> None:
        self.axis = StepAxis()
        self.totals = Totals()
        self.read_a_document = False
        """Whether it was fed one JSON document, which has no place for an error."""
        self.bytes_since_a_step = 0
        """To within the size of what it is fed at a time."""
        self._pattern = re.compile(pattern) if pattern else None
        self._decoder: codecs.IncrementalDecoder | None = None
        self._unfinished = ""
        self._line = 0
        self._text = TextReader()
        self._table: Table | None = None
        self._complaints: list[events.Notice] = []
        self._complained = 0
        self._fed_at = 0.0
        self._follows_a_frame = False
        self._counts_by_bar = False
        """Whether the losses come in Hugging Face's dicts, beside a bar that has the total."""

    def feed(self, data: bytes) -> None:
        if self._decoder is None:
            self._decoder = codecs.getincrementaldecoder(encoding_of(data))("replace")
        *lines, unfinished = _BREAK.split(self._unfinished + self._decoder.decode(data))
        self._unfinished, self._fed_at = ends_of(unfinished), time.monotonic()
        self.bytes_since_a_step += len(data)
        for line in lines:
            self._read(line)

    def feed_json(self, document: Any) -> bool:
        """Reads a list of rows, or a trainer_state.json, and says whether the document was one of those."""
        rows = document.get("log_history") if isinstance(document, dict) else document
        if self._pattern or not isinstance(rows, list):
            return False
        for row in rows:
            if isinstance(row, dict) and "train_runtime" not in row:
                self._line += 1
                self._add(self._read_text(ends_of(json.dumps(row))))
        self.read_a_document = True
        if isinstance(document, dict):
            self.totals.note_trainer_state(document)
        return True

    def finish(self) -> None:
        self._read(self._unfinished)
        self._unfinished, self._fed_at = "", 0.0
        self._place_dicts()
        if self._counts_by_bar and self._text.bar:
            self.totals.note_exactly(*self._text.bar[:2])
        self.axis.finish()

    def records(self, *, live: bool) -> Iterator[events.Record]:
        """The records that are new. A `live` step is stamped with the time at which it was read."""
        if live and time.monotonic() - self._fed_at > _HOLD_DICTS_S:
            self._place_dicts()
        rows, now = sorted(self.axis.take().items()), time.time()
        for start in range(0, len(rows), _ROWS_IN_A_RECORD):
            chunk = rows[start : start + _ROWS_IN_A_RECORD]
            names = dict.fromkeys(name for _, row in chunk for name in row)
            series = {str(name): [row.get(name) for _, row in chunk] for name in names}
            if live:
                series[str(StepSeries.TIME)] = [now if _ends_a_step(row) else None for _, row in chunk]
            yield events.Steps(t=now, step=[step for step, _ in chunk], series=series, from_log=True)
        yield from self._complaints
        self._complaints = []

    def _read(self, line: str) -> None:
        self._line += 1
        # The source line under a traceback's frame may read like a loss.
        is_source, self._follows_a_frame = self._follows_a_frame and "    " in line, _FRAME_END in line
        if is_source or ("│ " in line and _BOXED_SOURCE.search(line)):
            return
        self.totals.note_line(line[:MAX_LINE_CHARS])
        if not (self._table or self._pattern or _PROMISING.search(line)):
            return
        line = "\t".join(map(plain, ends_of(line).split("\t")))
        if self._pattern:
            self._add(self._by_pattern(self._pattern, line))
        elif self._table and (reading := self._table.read(line)):
            self._add(reading)
        elif table := Table.starting_at(line, self._complain):
            self._table = table
        elif _PROMISING.search(line):
            bar = self._text.bar
            reading = self._read_text(line)
            moved = bar and self._text.bar and self._text.bar[0] != bar[0]
            if bar and moved:
                self.axis.spread_to(bar[0], bar[2])
            self._add(reading)

    def _read_text(self, line: str) -> Reading | None:
        if value := unreadable_loss(line):
            self._complain(f"the loss is '{value[:30]}', which is not a number")
        return self._text.read(line)

    def _add(self, reading: Reading | None) -> None:
        if not reading:
            return
        if reading.values or reading.weak_loss is not None:
            self.bytes_since_a_step = 0
        if reading.awaits_count and self._text.bar:
            self._counts_by_bar = True
            self.totals.skips_at_the_end = 0
        elif _ends_a_step(reading.values) or reading.weak_loss is not None:
            self.totals.note_reading(reading)
        self.axis.add(reading)

    def _place_dicts(self) -> None:
        count, _, step_ms = self._text.bar or (None, None, None)
        self.axis.spread_to(count, step_ms)

    def _by_pattern(self, pattern: re.Pattern[str], line: str) -> Reading | None:
        if not (match := pattern.search(line)):
            return None
        fields = []
        for name, text in match.groupdict().items():
            try:
                fields += [(meaning(name), number(text.strip(" ,;")), "")] if text else []
            except ValueError:
                self._complain(f"'{text[:30]}' for the pattern's '{name}' is not a number")
        return from_fields(fields)

    def _complain(self, problem: str) -> None:
        self._complained += 1
        if self._complained <= _MAX_COMPLAINTS:
            self._complaints.append(
                events.Notice(t=time.time(), topic=Topic.UNREAD_LOSS, text=f"Line {self._line}: {problem}.")
            )
