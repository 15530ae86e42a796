"""Journal: appends a node's records to its events file, with secrets masked, also on a full disk."""

import threading
from collections.abc import Collection

from gputui import events
from gputui.config.secrets import masked
from gputui.protocol.limits import Limit
from gputui.runs.folder import RunFolder
from gputui.runs.overflow import OverflowingFile

_MAX_BACKLOG_BYTES = 64_000_000


class Journal:
    """Writes a node's records. What no disk has room for is kept, and written once one has."""

    def __init__(self, folder: RunFolder, node: int, secrets: Collection[str] = ()) -> None:
        """`secrets` are those of the job's command and environment, which an error may repeat."""
        self._folder, self._secrets = folder, secrets
        self._file = OverflowingFile(folder.events_path(node))
        self._backlog = bytearray()
        self._lock = threading.Lock()
        self._overflowed = False
        self.written_bytes = 0

    @property
    def problem(self) -> str | None:
        return self._file.problem

    def add(self, record: events.Record) -> None:
        routine = isinstance(record, events.Routine)
        self._add(events.to_json(record if routine else masked(record, self._secrets)), routine=routine)

    def add_as_sent(self, line: bytes, record: events.Record | None) -> None:
        """Adds a line from the pipe, and the record that it holds. A damaged one holds none."""
        if isinstance(record, events.Routine):
            self._add(line, routine=True)  # It has only numbers.
        elif record is None:
            self._add(masked(line.decode(errors="replace"), self._secrets).encode(), routine=False)
        else:
            self.add(record)

    def _add(self, line: bytes, *, routine: bool) -> None:
        with self._lock:
            if not (routine and self.problem) or len(self._backlog) < _MAX_BACKLOG_BYTES:
                self._backlog += line + b"\n"
            elif not self._overflowed:
                self._overflowed = True
                self._backlog += events.to_json(events.dropped(Limit.EVENTS)) + b"\n"

    def flush(self) -> None:
        with self._lock:
            before = self.problem
            count = self._file.write(self._backlog) if self._backlog else 0
            self.written_bytes += count
            del self._backlog[:count]
        if self.problem != before:
            message = (
                f"The run cannot be written: {self.problem}. Its steps wait in memory until there is room."
            )
            self._folder.report_problem(self.problem and message)

    def close(self) -> None:
        """Writes what is left."""
        self.flush()
        with self._lock:
            self._file.move_back()
        if self.problem:
            self._folder.report_problem(
                f"The run's end is lost: {self.problem}. The temporary folder had no room for it either."
            )
