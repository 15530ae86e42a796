"""Finding the file that has a process's loss, and reading it from its beginning.

It looks again and again until one has: the process may still be loading. Event files come before text,
as they have exact values and times.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from gputui import events
from gputui.errors import UsageError
from gputui.logs import tfevents
from gputui.logs.content import Content
from gputui.logs.reader import LogReader
from gputui.protocol.notices import Topic
from gputui.protocol.series import StepSeries
from gputui.recorder.attached import files, target
from gputui.recorder.attached.event_files import EventFileSearch
from gputui.recorder.attached.files import Written
from gputui.recorder.attached.growing_board import GrowingBoard
from gputui.units import plural

_INTERVAL_S = 0.5
_SHARE_OF_TIME = 0.03
"""Searching and rereading each slow down until they take no more than this share of a core."""
_LONGEST_PAUSE_S = 15
"""The searches come further and further apart, up to this."""
_SAMPLE_BYTES = 200_000
_NAME_ONE = "`gputui attach --log FILE` takes the loss from a file that you name."


class LossWatch:
    """It works on a thread, as a search can hang on a network file system."""

    def __init__(
        self,
        process: psutil.Process,
        named: Path | None,
        pattern: str | None,
        add: Callable[[events.Record], None],
        follow_text: Callable[[Path], None],
    ) -> None:
        """`named` is the log that the user has given."""
        self.outputs: list[Path] = []
        """The text files that may show how it ends: its stdout and its stderr, or else its log."""
        self._process, self._named, self._pattern = process, named, pattern
        self._add, self._follow_text = add, follow_text
        self._board, self._event_files = GrowingBoard(), EventFileSearch()
        self._texts: dict[Written, Path | None] = {}
        """The files that could be logs, each with its lasting path if it is an output."""
        self._reads_text = False
        self._said: str | None = None
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def finish(self, meanwhile: Callable[[], object], patience_s: float) -> None:
        """Has it look once more, as the last lines may hold the NaN."""
        self._ending.set()
        deadline = time.monotonic() + patience_s
        while self._thread.is_alive() and time.monotonic() < deadline:
            meanwhile()
        if self._thread.is_alive():
            self._say(Topic.DROPPED, "Its files could not be read to their ends in time.")

    def _run(self) -> None:
        first_at = search_at = time.monotonic()
        is_last = False
        try:
            while not (self._reads_text or is_last):
                is_last, began = self._ending.is_set(), time.monotonic()
                if began >= search_at or is_last:
                    self._search()
                    pause_s = min((began - first_at) / 4, _LONGEST_PAUSE_S)
                    search_at = began + max((time.monotonic() - began) / _SHARE_OF_TIME, pause_s)
                began = time.monotonic()
                self._read()
                self._ending.wait(max(_INTERVAL_S, (time.monotonic() - began) / _SHARE_OF_TIME))
        except Exception as error:
            self._say(Topic.PROBE_OFF, f"The log reader gave up: {error}")

    def _search(self) -> None:
        family = [*target.family_of(self._process), *target.fellow_ranks(self._process)]
        if not self._named:
            self._event_files.note(family)
        for file in files.open_for_writing(family) + self._event_files.find():
            with suppress(OSError):
                if "tfevents" not in Path(file.name).name:
                    self._note_text(file)
                elif not (self._named or self._pattern or Path(file.name) in self._board):
                    self._board.add_file(Path(file.name), file.lasting_path())
        if self._named and self._named not in self._board and tfevents.is_event_file(Content(self._named)):
            self._board.add_file(self._named, self._named)

    def _note_text(self, file: Written) -> None:
        """Only an output is held on to at once. Any other file could be a checkpoint."""
        if file not in self._texts:
            self._texts[file] = file.lasting_path() if file.is_output else None
            self.outputs = list(filter(None, self._texts.values()))

    def _read(self) -> None:
        for record in self._board.records():
            self._add(record)
        if self._board.followed:
            first, *later = self._board.followed
            more = f", and from {plural(len(later), 'later run')} of it, in a row" if later else ""
            self._say(Topic.LOSS_SOURCE, f"Its loss is read from {first}{more}.")
        elif self._named and self._named not in self._board:
            self._start_on_text(self._named, str(self._named))
        elif best := self._text_with_the_most_losses():
            self._start_on_text(self._texts[best] or best.lasting_path(), best.name)
        else:
            self._say(Topic.LOSS_SOURCE, self._why_no_loss())

    def _text_with_the_most_losses(self) -> Written | None:
        losses = {}
        for file, lasting_path in list(self._texts.items()):
            try:
                path = lasting_path or file.path()
                # What it has not written to since its start is an earlier job's.
                if path.stat().st_mtime >= self._process.create_time():
                    losses[file] = _losses_in(path, self._pattern, self._ending.is_set())
            except (OSError, UsageError):
                if not file.is_output:
                    del self._texts[file]
        return max(filter(losses.__getitem__, losses), key=losses.__getitem__, default=None)

    def _start_on_text(self, path: Path, name: str) -> None:
        self._reads_text = True
        if not any(_is_same_file(path, output) for output in self.outputs):
            self.outputs = [*self.outputs, path]
        self._say(Topic.LOSS_SOURCE, f"Its loss is read from {name}.")
        self._follow_text(path)

    def _why_no_loss(self) -> str | None:
        pid = self._process.pid
        if self._ending.is_set() and self._said:
            return None  # Nothing can be seen of a process that has ended.
        if self._named:
            return f"{self._named} has no loss so far."
        if output := next((file for file in self._texts if file.is_output), None):
            if not os.access(self._texts[output] or "", os.R_OK):
                return f"Its output goes to {output.name}, which you may not read."
            return f"No loss has shown in {output.name} so far. Python holds output back, unless it has -u."
        if not files.can_look_into(pid):
            return f"Its files cannot be seen, as it is another user's. {_NAME_ONE}"
        where = files.where_output_goes(pid)
        return (
            f"Its output goes to {where}, which gputui cannot read, and no log has a loss so far. {_NAME_ONE}"
        )

    def _say(self, topic: Topic, text: str | None) -> None:
        if text and text != self._said:
            self._said = text
            self._add(events.Notice(t=time.time(), topic=topic, text=text.encode(errors="replace").decode()))


def _losses_in(path: Path, pattern: str | None, is_complete: bool) -> int:
    """How many losses the two ends of a text file have. Raises UsageError for any other kind of file."""
    content = Content(path)
    if content.is_packed or b"\0" in content.head.lstrip(b"\0"):
        raise UsageError(f"{path} is not text.")
    sample = content.last_text(_SAMPLE_BYTES).encode()
    if content.size > _SAMPLE_BYTES:  # A table's heading is at its start.
        sample = content.head.rpartition(b"\n")[0] + b"\n" + sample.partition(b"\n")[2]
    reader = LogReader(pattern)
    reader.feed(sample)
    reader.finish(is_cut_off=not is_complete)
    steps = [record for record in reader.records(live=False) if isinstance(record, events.Steps)]
    return sum(loss is not None for one in steps for loss in one.series.get(StepSeries.LOSS, ()))


def _is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False
