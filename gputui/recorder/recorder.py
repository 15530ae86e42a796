"""The life of one run on one node."""

import math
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
from gputui.config import machine
from gputui.errors import UsageError
from gputui.recorder import processes, torchrun
from gputui.recorder.journal import Journal
from gputui.recorder.launch import python_module
from gputui.recorder.pipe import PIPE_VARIABLE, Pipe
from gputui.recorder.sampler import Sampler
from gputui.recorder.stalls import StallWatch
from gputui.runs.folder import RunFolder

_TICK_S = 0.1
_HEARTBEAT_S = 2.0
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
        self._give_up_at = math.inf
        self._stalls = StallWatch(self._config.checks, node)
        self._journal = Journal(folder.events_path(node))
        # Not in the run folder: a network file system may not have FIFOs.
        self._pipe = Pipe(scratch / "pipe")
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        processes.adopt_orphans()
        self._process = self._spawn()
        self._sampler = Sampler(self._journal, node, health=self._config.kind == "card")

    def record(self) -> None:
        workload = processes.Workload(self._process.pid)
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
        code = -signal.SIGKILL if workload.exit_code is None else workload.exit_code
        if by_itself and code > 0:
            for failure in torchrun.silent_deaths(self._folder.output_path(self._node)):
                self._journal.add(failure)
        self._journal.add(events.Exit(t=time.time(), node=self._node, code=code, stopped=not by_itself))
        self._journal.flush()
        if self._journal.problem:
            print(f"The events could not be written: {self._journal.problem}.", file=sys.stderr)

    def wait_for_other_nodes(self) -> None:
        deadline = time.monotonic() + _OTHER_NODES_PATIENCE_S
        while self._folder.is_live(apart_from=self._node) and time.monotonic() < deadline:
            self._tick()

    def _spawn(self) -> "subprocess.Popen[bytes]":
        command = [*python_module("gputui.worker"), str(self._folder.meta_path)]
        if self._config.nproc:
            command = torchrun.command(self._config, self._node, self._folder.meta.id, command)
        environment = os.environ | {PIPE_VARIABLE: str(self._pipe.path), "PYTHONUNBUFFERED": "1"}
        if self._config.nproc:
            # torchrun would choose one thread, and print a banner about it.
            environment.setdefault("OMP_NUM_THREADS", str(max(machine.cores() // self._config.nproc, 1)))
        with self._folder.output_path(self._node).open("ab") as output:
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
            )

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
        ready, _, _ = select.select([self._pipe.fileno(), *lifeline], [], [], _TICK_S)
        self._relay()
        self._journal.flush()
        if self._lifeline in ready:
            self._on_signal(signal.SIGHUP, None)
        self._stopping |= self._folder.stop_requested()
        if time.monotonic() - self._beat_at > _HEARTBEAT_S:
            self._beat_at = time.monotonic()
            with suppress(OSError):
                os.utime(self._heartbeat)
                # With its folder deleted, nothing could stop a preset any more.
                self._stopping |= os.fstat(self._heartbeat).st_nlink == 0 and bool(self._config.workload)

    def _relay(self) -> None:
        for line in self._pipe.records():
            # Even a line that does not decode is kept: readers count it as damage, and no check hides it.
            self._journal.add_line(line)
            match events.decode(line):
                case events.Steps(step=steps):
                    self._sampler.training_started()
                    self._stalls.stepped(max(steps, default=0))
                case events.Stage(name="warming up"):
                    self._sampler.training_started()
                    self._stalls.stepped(0)
                case events.Device(kind=kind, uuid=uuid):
                    self._stalls.checks = self._config.for_device(kind).checks
                    if uuid:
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


def _write_verdict(folder: RunFolder) -> None:
    # Imported late, so that the workload does not wait for numpy.
    from gputui.analysis.judge import judge
    from gputui.runs.run import Run

    run = Run(folder)
    if run.ended:
        folder.write_verdict(judge(run))
