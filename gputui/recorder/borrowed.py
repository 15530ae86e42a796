"""A worker that the warm worker forks for this recorder, and that is therefore not its child."""

import select
import signal
import socket
import time

from gputui import events
from gputui.protocol.stages import StageName
from gputui.protocol.warm import MOST_BYTES
from gputui.recorder import processes
from gputui.recorder.recorder import Recorder


class BorrowedWorkload(processes.Workload):
    def __init__(self, pid: int, keeper_pid: int, answers: socket.socket) -> None:
        super().__init__(pid)
        self._answers = answers
        self._keeper_is_gone = False
        processes.borrow(pid, keeper_pid)

    def reap(self) -> bool:
        """The keeper collects them. It reports the exit code, and stays for as long as any is left."""
        while not self._keeper_is_gone and _has_come(self._answers):
            code = self._answers.recv(MOST_BYTES)
            self._keeper_is_gone = not code
            if self.exit_code is None:
                # Without its keeper nobody can say how the worker ends, so the run counts as killed.
                self.exit_code = int(code or -signal.SIGKILL)
        return not self._keeper_is_gone or bool(processes.descendants())


def borrow(recorder: Recorder) -> BorrowedWorkload | None:
    """Waits for the worker that was ordered. None if none comes, or the run is stopped meanwhile."""
    if (answers := recorder.ordered) is None:
        return None
    if not _has_come(answers):
        recorder.journal.add(events.Stage(t=time.time(), name=StageName.IMPORTING, detail="torch"))
    while not (_has_come(answers) or recorder.stop.asked):
        recorder.tick()
        recorder.signals.take()  # There is no job yet to pass any to, but they can stop the run.
    # One number alone is the exit code of a fork that could not start.
    if _has_come(answers) and len(pids := answers.recv(MOST_BYTES).split()) == 2:
        return BorrowedWorkload(int(pids[0]), int(pids[1]), answers)
    answers.close()
    return None


def _has_come(answers: socket.socket) -> bool:
    """Whether there is an answer to read, or the other end has closed."""
    return bool(select.select([answers], [], [], 0)[0])
