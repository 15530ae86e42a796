"""Reading a command's output as it runs: for its steps, or only for a NaN once its probe sees the steps."""

import math
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from gputui import events
from gputui.config.secrets import masked_text
from gputui.logs.reader import LogReader, ends_of
from gputui.logs.text import TextReader
from gputui.plaintext import plain
from gputui.protocol.logged import must_be_finite
from gputui.protocol.notices import Topic
from gputui.runs.rotation import RotatingTail
from gputui.runs.tail import Tail

_INTERVAL_S = 0.2
_PROBES_HEAD_START_S = 3
"""Remarks on printed steps wait so long, as the probe's steps may yet replace those."""
_LINES_LOST = "Lines may be missing: the log was rotated or overwritten, and no readable copy lies beside it."
_NON_FINITE = re.compile(rb"nan\b|inf\b")


class Follower:
    """Reads a growing file on a thread, so that a flood of output cannot hold up the pipe or a stop."""

    def __init__(
        self,
        path: Path,
        pattern: str | None,
        add: Callable[[events.Record], None],
        *,
        has_backlog: bool = False,
    ) -> None:
        """With `has_backlog`, the lines that are already in the file get no time of arrival."""
        self._has_backlog = has_backlog
        self.wants_steps = True
        self._path = path
        self._reader = LogReader(pattern)
        self._add = add
        self._first_step_at = math.inf
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def finish(self, meanwhile: Callable[[], object]) -> None:
        """Reads to the end, as the last lines may hold the NaN."""
        self._ending.set()
        self._thread.join(0.05)
        while self._thread.is_alive():
            meanwhile()

    def _run(self) -> None:
        try:
            self._read_steps()
            if not self.wants_steps:
                self._look_for_nan()
        except Exception as error:
            self._add(events.Notice(t=0, topic=Topic.PROBE_OFF, text=f"The log reader gave up: {error!r}."))

    def _read_steps(self) -> None:
        ending = has_warned = False
        with closing(RotatingTail(self._path)) as tail:
            while self.wants_steps and not ending:
                for chunk in tail.chunks(is_last=(ending := self._ending.is_set())):
                    if not self.wants_steps:
                        return
                    self._reader.feed(chunk)
                    self._pass_on(self._reader.records(live=not self._has_backlog))
                if self._has_backlog:
                    self._has_backlog = False
                    self._warn_of_earlier_jobs()
                if tail.may_have_lost_lines and not has_warned:
                    has_warned = True
                    self._add(events.Notice(t=time.time(), topic=Topic.DROPPED, text=_LINES_LOST))
                if ending:
                    self._reader.finish()
                self._pass_on(self._reader.records(live=True))
                if ending or time.monotonic() > self._first_step_at + _PROBES_HEAD_START_S:
                    self._pass_on(self._reader.remarks("--pattern"))
                self._ending.wait(_INTERVAL_S)

    def _warn_of_earlier_jobs(self) -> None:
        if (step := self._reader.went_back_at) is not None:
            words = f"The log's count goes back at step {step:,}. What comes before may be an earlier job's."
            self._add(events.Notice(t=time.time(), topic=Topic.ABOUT_THE_FILE, text=words))

    def _pass_on(self, records: Iterable[events.Record]) -> None:
        for record in records:
            self._first_step_at = min(self._first_step_at, time.monotonic())
            if self.wants_steps:
                self._add(record)

    def _look_for_nan(self) -> None:
        """Looks for a printed NaN. The probe sees only what is backpropagated, so no validation loss."""
        tail, ending, unfinished = Tail(self._path), False, b""
        while not ending:
            ending = self._ending.wait(_INTERVAL_S)
            for chunk in tail.chunks():
                data = (unfinished + chunk).replace(b"\r", b"\n")
                unfinished = data.rpartition(b"\n")[2][-4_000:]
                if _may_hold_nan(data) and (line := _nan_in(data)):
                    words = f"It printed a loss that is not finite: {masked_text(line.strip())[:160]}"
                    self._add(events.Notice(t=time.time(), topic=Topic.PRINTED_NAN, text=words))
                    return


def _may_hold_nan(data: bytes) -> bool:
    """A quick look, which spares nearly all output the slow reading."""
    lower = data.lower()
    return b"loss" in lower and _NON_FINITE.search(lower) is not None


def _nan_in(data: bytes) -> str | None:
    for raw in data.split(b"\n"):
        if _may_hold_nan(raw):
            line = plain(ends_of(raw.decode(errors="replace")))
            reading = TextReader().read(line)
            # A progress bar may show NaN until it has a first value.
            values = reading.values if reading and not (reading.redrawn and not reading.counter) else {}
            if any(must_be_finite(name) and not math.isfinite(value) for name, value in values.items()):
                return line
    return None
