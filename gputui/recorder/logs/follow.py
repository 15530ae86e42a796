"""Reading a command's output while it runs, for as long as its probe sees no step."""

import threading
from collections.abc import Callable
from pathlib import Path

from gputui import events
from gputui.recorder.logs.reader import LogReader
from gputui.runs.tail import Tail

_INTERVAL_S = 0.2


class Follower:
    """On a thread, so that a flood of output cannot hold up the pipe or a stop."""

    def __init__(self, path: Path, pattern: str | None, add: Callable[[events.Record], None]) -> None:
        self._tail = Tail(path)
        self._reader = LogReader(pattern)
        self._add = add
        self._ending = threading.Event()
        self._cancelled = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        self._cancelled = True
        self._ending.set()

    def finish(self, meanwhile: Callable[[], object]) -> None:
        """Reads to the end, as the last lines may hold the NaN."""
        self._ending.set()
        self._thread.join(0.05)
        while self._thread.is_alive() and not self._cancelled:
            meanwhile()

    def _run(self) -> None:
        ending = False
        while not ending:
            ending = self._ending.wait(_INTERVAL_S)
            try:
                for chunk in self._tail.chunks():
                    if self._cancelled:
                        return
                    self._reader.feed(chunk)
                    self._pass_on()
                if ending:
                    self._reader.finish()
                self._pass_on()
            except Exception as error:
                self._add(events.Notice(t=0, topic="probe", text=f"The log reader gave up: {error!r}."))
                return

    def _pass_on(self) -> None:
        for record in self._reader.records(live=True):
            if not self._cancelled:
                self._add(record)
