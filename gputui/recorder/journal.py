"""Appending to a run's events file."""

import os
import tempfile
import threading
import time
import weakref
from contextlib import suppress

from gputui import events
from gputui.protocol.notices import Topic
from gputui.runs.folder import RunFolder

_MAX_BACKLOG_BYTES = 64_000_000


class Journal:
    """Writes a node's records. What a full disk refuses is kept, and written once there is room."""

    def __init__(self, folder: RunFolder, node: int) -> None:
        self._folder = folder
        self._path = folder.events_path(node)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        # The app may import many logs. A recorder's threads may write until its very end.
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._backlog = bytearray()
        self._lock = threading.Lock()
        self._overflowed = False
        self.written_bytes = 0
        self.problem: str | None = None

    def add(self, record: events.Record) -> None:
        self.add_line(events.to_json(record), routine=isinstance(record, events.Routine))

    def add_line(self, line: bytes, *, routine: bool) -> None:
        with self._lock:
            if not (routine and self.problem) or len(self._backlog) < _MAX_BACKLOG_BYTES:
                self._backlog += line + b"\n"
            elif not self._overflowed:
                self._overflowed = True
                words = f"The events could not be written for too long ({self.problem}), and some are lost."
                self._backlog += (
                    events.to_json(events.Notice(t=time.time(), topic=Topic.DROPPED, text=words)) + b"\n"
                )

    def flush(self) -> None:
        with self._lock:
            before = self.problem
            try:
                while self._backlog:
                    count = os.write(self._descriptor, self._backlog)
                    self.written_bytes += count
                    del self._backlog[:count]
                self.problem = None
            except OSError as error:
                self.problem = error.strerror
        if self.problem != before:
            words = (
                f"The run cannot be written: {self.problem}. Its steps wait in memory until there is room."
            )
            self._folder.report_problem(self.problem and words)

    def close(self) -> None:
        """Writes what is left.

        If the disk is still full it goes to the temporary folder, which may be on another.
        """
        self.flush()
        if not self.problem:
            return
        words = f"The run could not be written: {self.problem}."
        with (
            suppress(OSError),
            tempfile.NamedTemporaryFile(prefix="gputui-", delete=False, buffering=0) as file,
        ):
            if file.write(self._backlog) == len(self._backlog):
                words += f" To mend it, make room and run: cat {file.name} >> {self._path}"
        self._folder.report_problem(words)
