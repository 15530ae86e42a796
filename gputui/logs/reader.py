"""From the bytes of a log, as they come, to `steps` records."""

import codecs
import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from gputui import events
from gputui.logs import choice, ultralytics
from gputui.logs.blocks import Blocks
from gputui.logs.fields import MAY_NAME_A_METRIC, Meaning, meaning
from gputui.logs.reading import AVERAGE_LOSS, Reading, from_fields
from gputui.logs.steps import StepAxis, Values
from gputui.logs.tables import Table
from gputui.logs.text import TextReader, is_closing_average, number, unreadable_loss
from gputui.logs.totals import Totals
from gputui.logs.trainer import TrainerSteps
from gputui.plaintext import encoding_of, plain
from gputui.protocol.limits import Drops, ends_of
from gputui.protocol.logged import stored_name
from gputui.protocol.notices import Topic
from gputui.protocol.reporters import ProgressSource
from gputui.protocol.series import Source, StepSeries

_ROWS_IN_A_RECORD = 500
_MAX_COMPLAINTS = 3
_HOLD_S = 0.5
_BREAK = re.compile(r"\r\n|[\r\n\x08]")
_FRAME_END = '.py", line '
_CURSOR_UP = "\x1b[A"
_BOXED_SOURCE = re.compile(r"│ [ ❱]{2,}\d+ (│|\w+ = )")
_PROMISING = re.compile(
    rf"loss|step|iter|it/s|s/it|epoch|episode|trl:|tel:|^(test|val|eval).*: *$|{MAY_NAME_A_METRIC}"
)


def steps_records(rows: Mapping[int, Values], *, live: bool = False) -> Iterator[events.Steps]:
    """A `live` step is stamped with the time at which it was read."""
    steps, now = sorted(rows), time.time()
    for start in range(0, len(steps), _ROWS_IN_A_RECORD):
        chunk = steps[start : start + _ROWS_IN_A_RECORD]
        names = dict.fromkeys(name for step in chunk for name in rows[step])
        series = {str(name): [rows[step].get(name) for step in chunk] for name in names}
        if live:
            series[str(StepSeries.TIME)] = [now if _ends_a_step(rows[step]) else None for step in chunk]
        yield events.Steps(t=now, step=chunk, series=series, from_log=True)


def _ends_a_step(row: Values) -> bool:
    return StepSeries.LOSS in row or StepSeries.STEP_MS in row


class LogReader:
    def __init__(self, pattern: str | None = None, loss: choice.LossChoice | None = None) -> None:
        self._drops = Drops()
        self.axis = StepAxis(loss, self._drops)
        self.totals = Totals()
        self.read_a_document = False
        """Whether it was fed one JSON document, which has no place for an error."""
        self.bytes_since_a_step = 0
        """To within the size of what it is fed at a time."""
        self._pattern = re.compile(pattern) if pattern else None
        self._decoder: codecs.IncrementalDecoder | None = None
        self._unfinished = ""
        self._line = 0
        self._blocks = Blocks()
        self._text = TextReader()
        self._trainer = TrainerSteps(self.axis.add)
        self._table: Table | None = None
        self._yolo: ultralytics.PrintedTable | None = None
        self._running_mean: Reading | None = None
        """The last of Keras' drawings. It waits, as the next may only repeat it."""
        self._complaints: list[events.Notice] = []
        self._complained = 0
        self._fed_at = 0.0
        self._follows_a_frame = False
        self._progress = events.Progress(t=0, by=ProgressSource.LOG)
        self._spoke_of_the_loss = False

    def feed(self, data: bytes) -> None:
        if self._decoder is None:
            self._decoder = codecs.getincrementaldecoder(encoding_of(data))("replace")
        first, *others = _BREAK.split(self._decoder.decode(data))
        *lines, unfinished = [self._unfinished + first, *others]
        self._unfinished, self._fed_at = self._drops.within_the_limit(unfinished), time.monotonic()
        self.bytes_since_a_step += len(data)
        for line in lines:
            self._take(line)

    def feed_json(self, document: Any) -> bool:
        """Reads a list of rows, or a trainer_state.json, and says whether the document was one of those."""
        rows = document.get("log_history") if isinstance(document, dict) else document
        if self._pattern or not isinstance(rows, list):
            return False
        for row in rows:
            if isinstance(row, dict) and not is_closing_average(line := json.dumps(row)):
                self._line += 1
                self._add(self._read_text(line))
        self.read_a_document = True
        if isinstance(document, dict):
            self.totals.note_trainer_state(document)
            if isinstance(reached := document.get("global_step"), int):
                self.axis.reach(reached)
        return True

    def finish(self, *, is_cut_off: bool = False) -> None:
        """The last line of a log that `is_cut_off` is left out, as it may end in the middle of a number."""
        if not is_cut_off:
            self._take(self._unfinished)
        self._unfinished, self._fed_at = "", 0.0
        self._stop_waiting()
        if (furthest := self._trainer.furthest) is not None:
            self.axis.reach(furthest)
        if bar := self._trainer.bar:
            self.totals.note_exactly(bar.at, bar.total)
        self.axis.finish()

    def records(self, *, live: bool) -> Iterator[events.Record]:
        """The steps and the complaints that are new."""
        if live and time.monotonic() - self._fed_at > _HOLD_S:
            self._stop_waiting()
        yield from steps_records(self.axis.take(), live=live)
        yield from self._complaints
        self._complaints = []

    def remarks(self, option: str) -> Iterator[events.Record]:
        """What is newly known of the job's length, its loss and what was dropped. `option` chooses a loss."""
        if not self.axis.found:
            return
        yield from map(events.dropped, self._drops.take())
        length, chosen = self.totals.length, self.axis.choice
        if self._trainer.bar and self._trainer.bar.total:
            length.stated_steps = self._trainer.bar.total
        # A total that the axis has passed is not the total of what the axis counts.
        steps = length.steps if self.axis.step <= (length.steps or 0) + 1 else None
        epoch, epoch_step = self.axis.epoch or (None, None)
        progress = events.Progress(
            t=0,
            by=ProgressSource.LOG,
            total_steps=steps,
            total_epochs=length.epochs,
            steps_per_epoch=length.steps_per_epoch,
            epoch=epoch,
            epoch_step=epoch_step,
        )
        if progress != self._progress:
            self._progress = progress
            yield replace(progress, t=time.time())
        if chosen and not self._spoke_of_the_loss and (notice := self._doubt(chosen, option)):
            self._spoke_of_the_loss = True
            yield notice

    @property
    def went_back_at(self) -> int | None:
        """The first step at which the count went back, unless epochs on lines of their own may be why."""
        may_be_an_epoch = self.totals.mentions_epochs and not self.axis.restart.has_epochs
        return None if may_be_an_epoch else self.axis.restart.step

    def _doubt(self, chosen: choice.LossChoice, option: str) -> events.Notice | None:
        rivals = [str(name) for name in self.axis.candidates.stand_ins]
        if chosen.loss is None:
            return choice.no_loss(rivals, [] if self._pattern else self.axis.names, option)
        if self.axis.is_fixed or chosen.loss in (StepSeries.LOSS, AVERAGE_LOSS) or len(rivals) < 2:
            return None
        words = f"{chosen.loss} was taken as the loss, but the log has {choice.listed(rivals)}."
        return events.Notice(t=time.time(), topic=Topic.DOUBTFUL_LOSS, text=f"{words} Choose with {option}.")

    def _stop_waiting(self) -> None:
        for line in self._blocks.flush():
            self._read(line)
        self._place_running_mean()
        self._trainer.flush()

    def _take(self, line: str) -> None:
        self._line += 1
        line = self._drops.within_the_limit(line)
        if self._pattern:
            self._read(line)
        elif line:
            for whole in self._blocks.lines_after(line):
                self._read(whole)

    def _read(self, raw: str) -> None:
        # The source line under a traceback's frame may read like a loss.
        is_source, self._follows_a_frame = self._follows_a_frame and "    " in raw, _FRAME_END in raw
        if is_source or ("│ " in raw and _BOXED_SOURCE.search(raw)):
            return
        ends = ends_of(raw)
        self.totals.note_line(ends)
        self._trainer.note_line(ends)
        is_promising = _PROMISING.search(raw.lower()) is not None
        if not (is_promising or self._table or self._yolo or self._pattern):
            return
        line = "\t".join(map(plain, raw.split("\t")))
        if self._pattern:
            self._add(self._by_pattern(self._pattern, line))
        elif not (self._read_as_yolos(ends_of(line)) or self._read_as_a_row(line)) and is_promising:
            reading = self._read_text(line)
            # A bar that is drawn below another is an evaluation's.
            if self._text.bar and not raw.endswith(_CURSOR_UP):
                self._trainer.note_bar(self._text.bar)
            self._add(reading)

    def _read_as_yolos(self, line: str) -> bool:
        if table := ultralytics.PrintedTable.starting_at(line):
            self._yolo = table
            return True
        if not (self._yolo and (reading := self._yolo.read(line))):
            return False
        if self._yolo.epoch:
            self.totals.note_epoch(*self._yolo.epoch)
        self._add(reading)
        return True

    def _read_as_a_row(self, line: str) -> bool:
        if self._table and (reading := self._table.read(line)):
            ultralytics.add_up(reading)
            self._add(reading)
            return True
        table = Table.starting_at(line, self._complain)
        has_better = self.axis.found or (self._table and self._table.has_a_loss)
        if table and (table.has_a_loss or not has_better):
            self._table = table
            return True
        return False

    def _read_text(self, line: str) -> Reading | None:
        if value := unreadable_loss(line):
            self._complain(f"the loss is '{value[:30]}', which is not a number")
        return self._text.read(line)

    def _add(self, reading: Reading | None) -> None:
        if not reading or not (reading.values or reading.stand_ins):
            return
        self.bytes_since_a_step = 0
        if reading.awaits_count:
            self.totals.skips_at_the_end = 0
            self._trainer.add(reading)
            return
        if _ends_a_step(reading.values) or reading.stand_ins:
            self.totals.note_reading(reading)
        waiting = self._running_mean
        if waiting and reading.is_running_mean and _only_repeats(reading, waiting):
            self._running_mean = None
        self._place_running_mean()
        if reading.is_running_mean and reading.counter != reading.total:
            self._running_mean = reading
        else:
            self.axis.add(reading)

    def _place_running_mean(self) -> None:
        if self._running_mean:
            self.axis.add(self._running_mean)
            self._running_mean = None

    def _by_pattern(self, pattern: re.Pattern[str], line: str) -> Reading | None:
        if not (match := pattern.search(line)):
            return None
        fields = []
        for name, text in match.groupdict().items():
            means = meaning(name)
            if means.role == "nothing":
                means = Meaning("other", stored_name(name, Source.LOG))
            try:
                fields += [(means, number(text.strip(" ,;")), "")] if text else []
            except ValueError:
                self._complain(f"'{text[:30]}' for the pattern's '{name}' is not a number")
        reading = from_fields(fields)
        reading.has_metric = reading.by_pattern = True
        return reading

    def _complain(self, problem: str) -> None:
        self._complained += 1
        if self._complained <= _MAX_COMPLAINTS:
            self._complaints.append(
                events.Notice(t=time.time(), topic=Topic.UNREAD_LOSS, text=f"Line {self._line}: {problem}.")
            )


def _only_repeats(reading: Reading, earlier: Reading) -> bool:
    loss = reading.values.get(StepSeries.LOSS)
    return reading.epoch == earlier.epoch and loss is not None and loss == earlier.values.get(StepSeries.LOSS)
