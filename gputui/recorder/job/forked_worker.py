"""Gets a preset's worker as a fork of the warm worker, so that it is not the recorder's child.

The request goes out before the recorder's other imports, so this file must stay quick to import.
"""

import os
import select
import signal
import socket
import time
from pathlib import Path
from typing import TYPE_CHECKING

from gputui import events
from gputui.config.schema import schema_of
from gputui.protocol import variables
from gputui.protocol.stages import StageName
from gputui.protocol.warm import MOST_BYTES, ForkRequest, connected_pair
from gputui.recorder import processes
from gputui.recorder.job.spawn import own_variables
from gputui.runs.folder import RunFolder

if TYPE_CHECKING:
    from gputui.recorder.recorder import Recorder


def request_fork(folder: RunFolder, pipe: Path, output: int) -> socket.socket | None:
    """Returns the socket for the answers, or None if the run has no warm worker."""
    if (descriptor := os.environ.pop(variables.WARM_WORKER, None)) is None:
        return None
    needs_transformers = schema_of(folder.meta.config.workload).needs_transformers
    try:
        request = ForkRequest(
            str(folder.meta_path), os.getcwd(), own_variables(folder, pipe), needs_transformers
        )
        answers, theirs = connected_pair()
        with theirs, socket.socket(fileno=int(descriptor)) as requests:
            socket.send_fds(requests, [request.encoded()], [theirs.fileno(), output])
    except OSError:
        return None
    return answers


class ForkedWorkload(processes.Workload):
    def __init__(self, pid: int, keeper_pid: int, answers: socket.socket) -> None:
        super().__init__(pid)
        self._answers = answers
        self._keeper_is_gone = False
        processes.track_forked_worker(pid, keeper_pid)

    def reap(self) -> bool:
        """The keeper collects them. It reports the exit code, and stays for as long as any is left."""
        while not self._keeper_is_gone and _is_readable(self._answers):
            code = self._answers.recv(MOST_BYTES)
            self._keeper_is_gone = not code
            if self.exit_code is None:
                # Without its keeper nobody can say how the worker ends, so the run counts as killed.
                self.exit_code = int(code or -signal.SIGKILL)
        return not self._keeper_is_gone or bool(processes.descendants())


def wait_for_fork(recorder: "Recorder") -> ForkedWorkload | None:
    """Waits for the worker that was requested. None if none comes, or the run is stopped meanwhile."""
    if (answers := recorder.fork_socket) is None:
        return None
    if not _is_readable(answers):
        recorder.journal.add(events.Stage(t=time.time(), name=StageName.IMPORTING, detail="torch"))
    while not (_is_readable(answers) or recorder.stop.asked):
        recorder.tick()
        recorder.signals.take()  # There is no job yet to pass any to, but they can stop the run.
    # One number alone is the exit code of a fork that could not start.
    if _is_readable(answers) and len(pids := answers.recv(MOST_BYTES).split()) == 2:
        return ForkedWorkload(int(pids[0]), int(pids[1]), answers)
    answers.close()
    return None


def _is_readable(answers: socket.socket) -> bool:
    """Whether there is an answer to read, or the other end has closed."""
    return bool(select.select([answers], [], [], 0)[0])
