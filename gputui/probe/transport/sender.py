"""The training process's end of the pipe. Only a background thread writes, so a step never waits for it."""

from __future__ import annotations

import _thread
import ctypes
import json
import math
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, Optional

from gputui.probe.transport.outbox import Outbox
from gputui.protocol import requests, variables
from gputui.protocol.facts import Facts
from gputui.protocol.limits import Drops, Limit
from gputui.protocol.logged import SeriesName
from gputui.protocol.notices import Topic
from gputui.protocol.requests import ProfileKind, ProfileOptions
from gputui.protocol.series import StepSeries
from gputui.protocol.stages import StageName

if TYPE_CHECKING:
    from gputui.probe.transport.failure import Description

_INTERVAL_S = 0.2
_MAX_QUEUED = 200_000
_MAX_ROWS = 500

StepValues = dict[SeriesName, float]
Row = tuple[int, StepValues]
FlatRow = tuple[int, float, float, float, float, Optional[int]]
"""A step and its values of FLAT_SERIES. It takes less time to make and to send than a Row."""
FLAT_SERIES = (StepSeries.LOSS, StepSeries.STEP_MS, StepSeries.TIME, StepSeries.LR, StepSeries.SAMPLES)
ProfileRequest = Literal["planned", ProfileKind]
"""A profiler for the next steps, or "planned" for the one that the run was started with."""
RecordType = Literal[
    "stage",
    "device",
    "facts",
    "notice",
    "steps",
    "nonfinite",
    "account",
    "profile",
    "failure",
    "stack",
    "mistake",
    "learning",
    "checksums",
    "origin",
    "shortage",
    "logged",
    "printed",
    "progress",
]
Send = Callable[..., None]
"""Sends a record, given its type and its fields, from any thread."""


def profile_options() -> ProfileOptions:
    options: ProfileOptions = json.loads(os.environ.get(variables.PROFILE, "{}"))
    return options


def overwrite(values: StepValues, later: StepValues) -> None:
    """Adds later values of the same step. The later one wins, but never over a NaN or an inf."""
    for name, value in later.items():
        if name not in values or math.isfinite(values[name]):
            values[name] = value


class Sender:
    def __init__(self, path: str, rank: int = 0, on_lost: Callable[[], object] | None = None) -> None:
        """Connects, or raises OSError if no recorder is listening.

        If it goes later, the thread calls `on_lost`.
        """
        self._pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        os.set_blocking(self._pipe, True)
        self.rank = rank
        self._on_lost = on_lost
        self._queue: deque[dict[str, Any] | Row | FlatRow | threading.Event] = deque()
        self._ends: deque[tuple[int, float]] = deque(maxlen=_MAX_QUEUED)
        self.step_ended: Callable[[tuple[int, float]], None] = self._ends.append
        """Queues a step's number and its Unix time, for a step whose values will come later."""
        self._wake = threading.Event()
        self._closing = False
        self._drops = Drops()
        self.lost = False
        self.sends_steps = True
        """False in a process whose losses are only checked, as another sends steps under its rank."""
        self.outbox: Outbox | None = None
        self.on_sent: Callable[[int], object] | None = None
        """Called with the number of the last step that has ended, each time that steps are sent."""
        self.profile_request: ProfileRequest | None = "planned" if profile_options().get("kind") else None
        """The profiler that is wanted. The training thread starts it between two steps."""
        self._requests = _Requests(os.path.join(os.path.dirname(path), requests.REQUESTS_FILE))
        # Not a threading.Thread: a script that joins every thread that it can find would wait for ever.
        _thread.start_new_thread(self._run, ())

    def send(self, record_type: RecordType, /, **fields: Any) -> None:
        """Queues one of the records of gputui.events."""
        self._queue.append(self._record(record_type, fields))
        self._wake.set()

    def stage(self, name: StageName, detail: str = "") -> None:
        self.send("stage", name=name, detail=detail)

    def downloading(self, what: str, done_bytes: int, total_bytes: int | None) -> None:
        self.send(
            "stage", name=StageName.DOWNLOADING, detail=what, done_bytes=done_bytes, total_bytes=total_bytes
        )

    def notice(self, topic: Topic, text: str) -> None:
        self.send("notice", topic=topic, text=text)

    def facts(self, facts: Facts) -> None:
        self.send("facts", **facts.known())

    def failure(self, description: Description, **about_the_process: int | None) -> None:
        self.send("failure", **description._asdict(), **about_the_process)

    def row(self, step: int, values: StepValues) -> None:
        """Queues some values of a step."""
        self.add_steps((step, values))

    def columns(self, first: int, series: dict[SeriesName, list[Any]]) -> None:
        """`row`, for steps that follow one another from `first` on."""
        steps = list(range(first, first + len(next(iter(series.values())))))
        self.add_steps(self._record("steps", {"step": steps, "series": series}))

    def add_steps(self, item: Row | FlatRow | dict[str, Any]) -> None:
        """If the queue is full, they are dropped."""
        if self.lost or len(self._queue) >= _MAX_QUEUED:
            self._drops.add(Limit.STEPS)
        elif self.sends_steps:
            self._queue.append(item)

    def flush(self, timeout_s: float) -> bool:
        """Waits until all that is queued is in the pipe, and says whether it is."""
        written = threading.Event()
        self._queue.append(written)
        self._wake.set()
        deadline = time.monotonic() + timeout_s
        while not (self.lost or self._closing) and time.monotonic() < deadline:
            if written.wait(_INTERVAL_S):
                return True
        return False

    def close(self, timeout_s: float = 5) -> None:
        self.flush(timeout_s)
        self._closing = True
        self._wake.set()

    def _record(self, record_type: RecordType, fields: dict[str, Any]) -> dict[str, Any]:
        return {"type": record_type, "t": round(time.time(), 4), "rank": self.rank, **fields}

    def _run(self) -> None:
        # Signals are for the script's threads. And a dead recorder must not kill it with SIGPIPE.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        hang_up = select.poll()
        hang_up.register(self._pipe, 0)
        try:
            while not hang_up.poll(0):
                self._wake.wait(_INTERVAL_S)
                self._wake.clear()
                closing = self._closing
                for request in self._requests.new():
                    self._answer(request)
                for item in self._take():
                    if isinstance(item, threading.Event):
                        item.set()
                    else:
                        self._write(_encode(item))
                if closing:
                    return
        except OSError:
            pass
        self.lost = True
        if self._on_lost:
            self._on_lost()

    def _answer(self, request: str) -> None:
        main_thread = threading.main_thread().ident or 0
        frame = sys._current_frames().get(main_thread)
        if request == requests.STACK and frame:
            self.send("stack", text="".join(traceback.format_stack(frame, limit=40)))
        elif request == requests.interrupt(os.getpid()):
            error = ctypes.py_object(KeyboardInterrupt)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(main_thread), error)
        elif request in requests.LIVE_PROFILE_KINDS:
            self.profile_request = request

    def _take(self) -> Iterator[dict[str, Any] | threading.Event]:
        rows: list[Row | FlatRow] = []
        count = len(self._queue)  # Counted first, so that a flush covers the ends that came before it.
        ends = [self._ends.popleft() for _ in range(len(self._ends))]
        if ends and self.sends_steps:
            steps, times = zip(*ends)
            self._note_sent(steps[-1])
            yield self._record("steps", {"step": steps, "series": {StepSeries.TIME: times}})
        items = [self._queue.popleft() for _ in range(count)]
        if self.outbox and self.sends_steps:
            is_flushing = any(isinstance(item, threading.Event) for item in items)
            for record_type, fields in self.outbox.collect(everything=is_flushing):
                yield self._record(record_type, fields)
        for limit in self._drops.take() + (self.outbox.drops.take() if self.outbox else []):
            yield self._record("notice", {"topic": Topic.DROPPED, "text": limit.value})
        for item in items:
            if rows and (not isinstance(item, tuple) or len(rows) == _MAX_ROWS):
                yield self._columns(rows)
                rows = []
            if isinstance(item, tuple):
                rows.append(item)
            else:
                yield item
        if rows:
            yield self._columns(rows)

    def _columns(self, rows: list[Row | FlatRow]) -> dict[str, Any]:
        if 2 in map(len, rows):
            steps, series = _merged(rows)
        else:
            steps, *columns = map(list, zip(*rows))
            series = dict(zip(FLAT_SERIES, columns))
            if not any(series[StepSeries.SAMPLES]):
                del series[StepSeries.SAMPLES]
        if ended := [step for step, at in zip(steps, series.get(StepSeries.TIME, ())) if at is not None]:
            self._note_sent(ended[-1])
        return self._record("steps", {"step": steps, "series": series})

    def _note_sent(self, step: int) -> None:
        if on_sent := self.on_sent:
            on_sent(step)

    def _write(self, data: bytes) -> None:
        """Writes a record in pieces, `PID+part` and last `PID=part`.

        Only short writes to a pipe stay whole.
        """
        size, writer = select.PIPE_BUF - 16, os.getpid()
        for start in range(0, len(data), size):
            more = b"+" if start + size < len(data) else b"="
            os.write(self._pipe, b"%d%s%s\n" % (writer, more, data[start : start + size]))


class _Requests:
    """The lines that the recorder has added to a file since this process started."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._read = self._size()

    def new(self) -> list[str]:
        size, data = self._size(), b""
        if size < self._read:  # It was cleaned away.
            self._read = 0
        if size > self._read:
            with suppress(OSError), open(self._path, "rb") as file:
                file.seek(self._read)
                data = file.read()
        self._read += len(data)
        return data.decode().split()

    def _size(self) -> int:
        try:
            return os.stat(self._path).st_size
        except OSError:
            return 0


def _merged(rows: list[Any]) -> tuple[list[int], dict[SeriesName, list[Any]]]:
    """The steps in order, and a column for each series. A step may have several rows."""
    by_step: dict[int, StepValues] = {}
    for step, *rest in rows:
        values = (
            rest[0]
            if len(rest) == 1
            else {name: value for name, value in zip(FLAT_SERIES, rest) if value is not None}
        )
        if by_step.setdefault(step, values) is not values:
            overwrite(by_step[step], values)
    steps = sorted(by_step)
    ordered = [by_step[step] for step in steps]
    return steps, {name: [values.get(name) for values in ordered] for name in dict.fromkeys(chain(*ordered))}


def _encode(record: dict[str, Any]) -> bytes:
    try:
        return json.dumps(record, separators=(",", ":"), allow_nan=False).encode()
    except ValueError:
        return _encode(_spell_non_finite(record))


def _spell_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spell_non_finite(item) for item in value]
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
