"""Appending to a run's events file."""

import os
import threading
from pathlib import Path

from gputui import events

_MAX_BACKLOG_BYTES = 64_000_000


class Journal:
    """What a full disk refuses is kept, and written once there is room again."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._backlog = bytearray()
        self._lock = threading.Lock()
        self.problem: str | None = None

    def add(self, record: events.Record) -> None:
        self.add_line(events.to_json(record))

    def add_line(self, line: bytes) -> None:
        with self._lock:
            if len(self._backlog) < _MAX_BACKLOG_BYTES:
                self._backlog += line + b"\n"

    def flush(self) -> None:
        with self._lock:
            try:
                while self._backlog:
                    del self._backlog[: os.write(self._descriptor, self._backlog)]
                self.problem = None
            except OSError as error:
                self.problem = error.strerror
