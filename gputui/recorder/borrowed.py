"""A worker that the warm worker forks for this recorder, and that is therefore not its child."""

import os
import select
import signal
import socket
import time

from gputui import events
from gputui.config.schema import schema_of
from gputui.protocol import variables
from gputui.protocol.stages import StageName
from gputui.protocol.warm import MOST_BYTES, Order, connected_pair
from gputui.recorder import processes, spawn
from gputui.recorder.recorder import Recorder

_USUAL_ANSWER_S = 0.1


class BorrowedWorkload(processes.Workload):
    def __init__(self, pid: int, keeper_pid: int, answers: socket.socket) -> None:
        super().__init__(pid)
        self._answers = answers
        self._keeper_is_gone = False
        processes.borrow(pid, keeper_pid)

    def reap(self) -> bool:
        """The keeper collects them. It reports the exit code, and stays for as long as any is left."""
        while not self._keeper_is_gone and select.select([self._answers], [], [], 0)[0]:
            code = self._answers.recv(MOST_BYTES)
            self._keeper_is_gone = not code
            if self.exit_code is None:
                # Without its keeper nobody can say how the worker ends, so the run counts as killed.
                self.exit_code = int(code or -signal.SIGKILL)
        return not self._keeper_is_gone or bool(processes.descendants())


def borrow(recorder: Recorder) -> BorrowedWorkload | None:
    """Orders a worker, and waits for it. None if there is no warm worker, or the run is stopped meanwhile."""
    if (descriptor := os.environ.pop(variables.WARM_WORKER, None)) is None:
        return None
    folder = recorder.folder
    own = spawn.own_variables(folder, recorder.pipe.path)
    order = Order(
        str(folder.meta_path), os.getcwd(), own, schema_of(recorder.config.workload).needs_transformers
    )
    answers, theirs = connected_pair()
    try:
        with (
            theirs,
            socket.socket(fileno=int(descriptor)) as orders,
            folder.output_path().open("ab") as output,
        ):
            socket.send_fds(orders, [order.encoded()], [theirs.fileno(), output.fileno()])
        if not select.select([answers], [], [], _USUAL_ANSWER_S)[0]:
            recorder.journal.add(events.Stage(t=time.time(), name=StageName.IMPORTING, detail="torch"))
        while not (select.select([answers], [], [], 0)[0] or recorder.stop.asked):
            recorder.tick()
            recorder.signals.take()  # There is no job yet to pass any to, but they can stop the run.
        pid, keeper_pid = map(int, answers.recv(MOST_BYTES, socket.MSG_DONTWAIT).split())
        return BorrowedWorkload(pid, keeper_pid, answers)
    except (OSError, ValueError):
        answers.close()
        return None
