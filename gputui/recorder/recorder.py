"""The life of one run on one node."""

import math
import os
import select
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from gputui import events
from gputui.errors import UsageError
from gputui.recorder import processes, profilers, torchrun
from gputui.recorder.journal import Journal
from gputui.recorder.launch import INVOCATION_VARIABLE
from gputui.recorder.logs import endings, files
from gputui.recorder.logs.follow import Follower
from gputui.recorder.pipe import Pipe
from gputui.recorder.sampler import Sampler
from gputui.recorder.spawn import spawn
from gputui.recorder.stalls import StallWatch
from gputui.runs.folder import RunFolder
from gputui.runs.tail import Tail

if TYPE_CHECKING:
    from gputui.runs.run import Run

_TICK_S = 0.1
_HEARTBEAT_S = 2.0
_CACHE_EVERY_BYTES = 8_000_000
_LAST_WORDS_S = 1.5
"""Before a stalled or abandoned workload is ended, its ranks get this long to send their stacks."""
_OTHER_NODES_PATIENCE_S = 60.0


class Recorder:
    def __init__(
        self, folder: RunFolder, node: int, heartbeat: int, lifeline: int | None, scratch: Path
    ) -> None:
        self._folder = folder
        self._config = folder.meta.config
        self._node = node
        self._heartbeat = heartbeat
        self._beat_at = 0.0
        self._lifeline = lifeline
        self._stopping = False
        self._heard_failure = False
        self._give_up_at = math.inf
        self._stalls = StallWatch(self._config.checks, node)
        self._journal = Journal(folder, node)
        # Not in the run folder: a network file system may not have FIFOs.
        self._pipe = Pipe(scratch / "pipe")
        # The end of a child wakes `_tick`.
        self._woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        processes.adopt_orphans()
        self._sampler: Sampler | None = None
        self._follower: Follower | None = None
        self._cached_bytes = 0
        self._caching: threading.Thread | None = None
        self._requests = Tail(folder.requests_path)

    def record(self) -> None:
        config = self._config
        if config.file:
            self._follow_file(Path(config.file))
        else:
            self._supervise()
        self._journal.close()

    def _follow_file(self, path: Path) -> None:
        with suppress(OSError):
            self._folder.output_path().symlink_to(path)
        self._follower = Follower(path, self._config.pattern, self._add_logged)
        while not self._stopping and self._give_up_at == math.inf and self._folder.meta_path.exists():
            self._tick()
            self._watch_for_trouble()
        self._follower.finish(meanwhile=self._tick)
        # Removed first, as writing through the link would overwrite the user's log.
        self._folder.output_path().unlink(missing_ok=True)
        files.conclude(self._folder, self._journal.add, stopped=True)

    def _supervise(self) -> None:
        output = self._folder.output_path(self._node)
        try:
            process = spawn(self._folder, self._node, self._pipe.path)
        except OSError as error:
            self._journal.add(
                events.Failure(t=time.time(), kind="exception", message=f"it cannot start: {error}")
            )
            self._journal.add(events.Exit(t=time.time(), node=self._node, code=126))
            return
        if advice := profilers.nsys_advice(self._folder, os.environ.get(INVOCATION_VARIABLE, "gputui ...")):
            self._journal.add(events.Notice(t=time.time(), topic="nsys", text=advice))
        workload = processes.Workload(process.pid)
        self._sampler = Sampler(self._journal, self._node, health=self._config.kind == "card")
        if self._config.command:
            self._follower = Follower(output, self._config.pattern, self._add_logged)
        # Only now, so that the workload does not wait for numpy; and not at the end, when the user does.
        import_module("gputui.analysis.judge")
        try:
            while workload.reap() and workload.exit_code is None:
                if self._stopping or time.monotonic() > self._give_up_at:
                    break
                self._tick()
                self._watch_for_trouble()
        finally:
            by_itself = workload.exit_code is not None
            if self._config.nnodes > 1 and workload.exit_code != 0:
                self._folder.report_death()
            workload.end(meanwhile=self._tick)
        self._sampler.close()
        while select.select([self._pipe], [], [], 0)[0]:
            self._relay()
        if self._follower:
            self._follower.finish(meanwhile=self._tick)
        code = -signal.SIGKILL if workload.exit_code is None else workload.exit_code
        if by_itself and code > 0:
            self._read_last_words(output)
        self._journal.add(events.Exit(t=time.time(), node=self._node, code=code, stopped=not by_itself))

    def _read_last_words(self, output: Path) -> None:
        """For deaths that no probe could report."""
        tail = Tail(output)
        tail.skip_to_last(endings.TAIL_BYTES)
        text = b"".join(tail.chunks()).decode(errors="replace")
        failures = list(torchrun.silent_deaths(text))
        if not (failures or self._heard_failure) and (
            printed := endings.failure_in(endings.after_the_last_loss(text))
        ):
            failures = [printed]
        for failure in failures:
            self._journal.add(failure)

    def _add_logged(self, record: events.Record) -> None:
        self._journal.add(record)
        if isinstance(record, events.Steps):
            self._stepped(record.step[-1])

    def _stepped(self, step: int) -> None:
        self._stalls.stepped(step)
        if self._sampler:
            self._sampler.training_started()

    def wait_for_other_nodes(self) -> None:
        deadline = time.monotonic() + _OTHER_NODES_PATIENCE_S
        while self._folder.is_live(apart_from=self._node) and time.monotonic() < deadline:
            self._tick()

    def _watch_for_trouble(self) -> None:
        if self._give_up_at < math.inf:
            return
        stall = self._stalls.poll()
        if stall:
            self._journal.add(stall)
        doomed = stall.fatal if stall else self._config.nnodes > 1 and self._folder.death_reported()
        if stall or doomed:
            self._pipe.ask("stack")
        if doomed:
            self._give_up_at = time.monotonic() + _LAST_WORDS_S

    def _tick(self) -> None:
        lifeline = [] if self._lifeline is None or self._stopping else [self._lifeline]
        ready, _, _ = select.select([self._pipe.fileno(), self._woken, *lifeline], [], [], _TICK_S)
        if self._woken in ready:
            os.read(self._woken, 4096)
        self._relay()
        self._journal.flush()
        if self._lifeline in ready:
            self._on_signal(signal.SIGHUP, None)
        self._stopping |= self._folder.stop_requested()
        for request in self._requests.lines():
            self._pipe.ask(request.decode(errors="replace"))
        if time.monotonic() - self._beat_at > _HEARTBEAT_S:
            self._beat_at = time.monotonic()
            self._keep_the_cache_fresh()
            with suppress(OSError):
                os.utime(self._heartbeat)
                # With its folder deleted, nothing could stop a preset any more.
                self._stopping |= os.fstat(self._heartbeat).st_nlink == 0 and bool(self._config.workload)

    def _keep_the_cache_fresh(self) -> None:
        """So that a long run opens at once the first time too. Reading a run brings its cache up to date."""
        written = self._journal.written_bytes
        busy = self._caching is not None and self._caching.is_alive()
        # Each refresh rewrites it all, so they come further and further apart.
        due = written - self._cached_bytes > max(_CACHE_EVERY_BYTES, self._cached_bytes / 20)
        if self._node == 0 and due and not busy:
            self._cached_bytes, self._caching = written, threading.Thread(target=_read, args=(self._folder,))
            self._caching.start()

    def _relay(self) -> None:
        for line in self._pipe.records():
            # Even a line that does not decode is kept: readers count it as damage, and no check hides it.
            record = events.decode(line)
            self._journal.add_line(line, routine=isinstance(record, events.Routine))
            match record:
                case events.Steps(step=steps, only_left_over=False):
                    if self._follower and self._follower.wants_steps:
                        self._follower.wants_steps = False
                        self._stalls = StallWatch(self._stalls.checks, self._node)
                    self._stepped(max(steps, default=0))
                case events.Stage(name="warming up"):
                    self._stepped(0)
                case events.Failure():
                    self._heard_failure = True
                case events.Device(kind=kind, uuid=uuid):
                    self._stalls.checks = self._config.for_device(kind).checks
                    if uuid and self._sampler:
                        self._sampler.follow(uuid)

    def _on_signal(self, number: int, frame: object) -> None:
        self._stopping = True
        with suppress(UsageError):  # So that the other nodes stop too.
            self._folder.request_stop()


def main() -> None:
    folder = RunFolder(Path(sys.argv[1]))
    node, heartbeat, *lifeline = map(int, sys.argv[2:])
    with tempfile.TemporaryDirectory(prefix="gputui-") as scratch:
        recorder = Recorder(folder, node, heartbeat, next(iter(lifeline), None), Path(scratch))
        recorder.record()
        if node == 0 and folder.meta_path.exists():
            recorder.wait_for_other_nodes()
            _write_verdict(folder)
    folder.heartbeat_path(node).unlink(missing_ok=True)


def _read(folder: RunFolder) -> "Run":
    from gputui.runs.run import Run

    return Run(folder)


def _write_verdict(folder: RunFolder) -> None:
    from gputui.analysis.judge import judge

    run = _read(folder)
    if run.ended:
        folder.write_verdict(judge(run))
