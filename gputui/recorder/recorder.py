"""The life of one run on one node."""

import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from gputui import events
from gputui.recorder import processes
from gputui.recorder.journal import Journal
from gputui.recorder.launch import python_module
from gputui.recorder.pipe import PIPE_VARIABLE, Pipe
from gputui.recorder.sampler import Sampler
from gputui.runs.folder import RunFolder

_TICK_S = 0.1
_HEARTBEAT_S = 2.0


class Recorder:
    def __init__(self, folder: RunFolder, heartbeat: int, lifeline: int | None, scratch: Path) -> None:
        self._folder = folder
        self._node = 0
        self._heartbeat = heartbeat
        self._beat_at = 0.0
        self._lifeline = lifeline
        self._stopping = False
        self._journal = Journal(folder.events_path(self._node))
        # Not in the run folder: a network file system may not have FIFOs.
        self._pipe = Pipe(scratch / "pipe")
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        processes.adopt_orphans()
        self._process = self._spawn()
        self._sampler = Sampler(self._journal, self._node)

    def record(self) -> None:
        workload = processes.Workload(self._process.pid)
        try:
            while workload.reap() and workload.exit_code is None and not self._stopping:
                self._tick()
        finally:
            stopped = workload.exit_code is None
            workload.end(meanwhile=self._tick)
        self._sampler.close()
        while select.select([self._pipe], [], [], 0)[0]:
            self._relay()
        code = -signal.SIGKILL if workload.exit_code is None else workload.exit_code
        self._journal.add(events.Exit(t=time.time(), node=self._node, code=code, stopped=stopped))
        self._journal.flush()
        if self._journal.problem:
            print(f"The events could not be written: {self._journal.problem}.", file=sys.stderr)

    def _spawn(self) -> "subprocess.Popen[bytes]":
        command = [*python_module("gputui.worker"), str(self._folder.meta_path)]
        environment = os.environ | {PIPE_VARIABLE: str(self._pipe.path), "PYTHONUNBUFFERED": "1"}
        cwd = self._folder.meta.cwd
        with self._folder.output_path(self._node).open("ab") as output:
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, cwd=cwd
            )

    def _tick(self) -> None:
        lifeline = [] if self._lifeline is None or self._stopping else [self._lifeline]
        ready, _, _ = select.select([self._pipe.fileno(), *lifeline], [], [], _TICK_S)
        self._relay()
        self._journal.flush()
        if self._lifeline in ready or self._folder.stop_requested():
            self._stopping = True
        if time.monotonic() - self._beat_at > _HEARTBEAT_S:
            self._beat_at = time.monotonic()
            with suppress(OSError):
                os.utime(self._heartbeat)

    def _relay(self) -> None:
        for line in self._pipe.records():
            # Even a line that does not decode is kept: readers count it as damage, and no check hides it.
            self._journal.add_line(line)
            match events.decode(line):
                case events.Steps() | events.Stage(name="warming up"):
                    self._sampler.training_started()
                case events.Device(uuid=str(uuid)):
                    self._sampler.follow(uuid)

    def _on_signal(self, number: int, frame: object) -> None:
        self._stopping = True


def main() -> None:
    path, heartbeat, *lifeline = sys.argv[1:]
    folder = RunFolder(Path(path))
    with tempfile.TemporaryDirectory(prefix="gputui-") as scratch:
        Recorder(folder, int(heartbeat), int(lifeline[0]) if lifeline else None, Path(scratch)).record()
    # Imported late, so that the workload does not wait for numpy.
    from gputui.analysis.judge import judge
    from gputui.runs.run import Run

    run = Run(folder)
    if run.ended:
        folder.write_verdict(judge(run))
    (folder.path / "heartbeat.0").unlink()
