"""The warm worker: it makes a worker's imports once, and forks a fresh worker for each request.

Its arguments are the descriptor of the socket for requests, and the id of the viewer, with which it dies.

    viewer ── this process, with torch ── keeper ── worker
              └── a fork, with transformers too ── keeper ── worker

There are two, so that a workload that needs only torch neither waits for transformers nor meets it. A keeper
has a session of its own, so its worker outlives the viewer. It reports the worker's exit code, and adopts its
orphans, as a recorder does for a worker that it has started itself.

Neither of the two ever touches a GPU: CUDA cannot be used in a fork of a process that has. Nor do they
import a user's own workload file, which is read anew for each run.
"""

import os
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import NamedTuple, NoReturn

from gputui import linux
from gputui.protocol.warm import MOST_BYTES, OUTDATED, ForkRequest, connected_pair
from gputui.worker import forking, imports, process

_SIGNALS_FOR_THE_WORKER = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class ReceivedRequest(NamedTuple):
    request: ForkRequest
    answers: socket.socket
    output: int

    def close(self) -> None:
        self.answers.close()
        os.close(self.output)


class TransformersFork:
    """The fork that imports transformers, as the first process sees it."""

    def __init__(self, pid: int, requests: socket.socket) -> None:
        self.pid: int | None = pid
        self.requests = requests
        self._was_asked = False

    def forward(self, received: ReceivedRequest) -> bool:
        """Passes a request on. Returns False if the fork has ended."""
        self._signal(signal.SIGCONT)
        self._was_asked = True
        try:
            descriptors = [received.answers.fileno(), received.output]
            socket.send_fds(self.requests, [received.request.encoded()], descriptors)
        except OSError:
            return False
        return True

    def pause(self) -> None:
        """Suspends its imports while a run is timed, unless they are done or a run waits for them."""
        if not self._was_asked and not select.select([self.requests], [], [], 0)[0]:
            self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        if self.pid is not None:
            os.kill(self.pid, number)


def main() -> NoReturn:
    requests = socket.socket(fileno=int(sys.argv[1]))
    linux.die_with_parent(int(sys.argv[2]))
    imports.import_torch()
    imports.import_for_optimizers()
    forking.check_safe()
    first_pid, (ours, theirs) = os.getpid(), connected_pair()
    if pid := os.fork():
        theirs.close()
        received = _serve(requests, TransformersFork(pid, ours))
    else:
        linux.die_with_parent(first_pid)
        requests.close()
        ours.close()
        imports.import_transformers()
        imports.import_model_classes()
        forking.check_safe()
        theirs.send(b"ready")
        received = _serve(theirs, None)
    _fork_and_keep_worker(received.answers)
    _become_the_worker(received)
    process.run_and_exit(received.request.meta_path, warm_start=True)


def _serve(requests: socket.socket, delegate: TransformersFork | None) -> ReceivedRequest:
    """Forks a keeper for each request that is not for `delegate`. It returns only in a keeper."""
    sources, keepers = forking.ImportedSources(), set[int]()
    woken, wake = connected_pair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        ready = select.select([requests, woken], [], [])[0]
        if woken in ready:
            woken.recv(MOST_BYTES)
            ended = _collect_children()
            keepers -= ended
            if delegate and delegate.pid in ended:
                delegate.pid = None
            if delegate and ended and not keepers:
                delegate.resume()
        if requests not in ready:
            continue
        received = _receive(requests)
        if sources.have_changed():
            os._exit(OUTDATED)
        if not (delegate and received.request.needs_transformers and delegate.forward(received)):
            if delegate:
                delegate.pause()
            if not (pid := os.fork()):
                break
            keepers.add(pid)
        received.close()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for connection in (requests, woken, wake, *([delegate.requests] if delegate else [])):
        connection.close()
    return received


def _receive(requests: socket.socket) -> ReceivedRequest:
    data, descriptors, _, _ = socket.recv_fds(requests, MOST_BYTES, 2)
    if not data:
        os._exit(0)
    return ReceivedRequest(ForkRequest.decoded(data), socket.socket(fileno=descriptors[0]), descriptors[1])


def _collect_children() -> set[int]:
    ended = set()
    with suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.add(pid)
    return ended


def _fork_and_keep_worker(answers: socket.socket) -> None:
    """Forks the worker, and stays until all that came from it has ended. It returns only in the worker."""
    os.setsid()
    linux.adopt_orphans()
    if not (worker := os.fork()):
        return
    # A scheduler signals every process of a job, and the exit code must still be reported.
    for number in _SIGNALS_FOR_THE_WORKER:
        signal.signal(number, signal.SIG_IGN)
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == worker:
                with suppress(OSError):
                    answers.send(b"%d" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def _become_the_worker(received: ReceivedRequest) -> None:
    """Gives this process all that a worker gets from its recorder."""
    request = received.request
    os.setpgrp()
    os.environ.update(request.variables)
    sys.argv[1:] = [request.meta_path]
    forking.reseed()
    try:
        os.chdir(request.cwd)
        received.answers.send(b"%d %d" % (os.getpid(), os.getppid()))
    except OSError:  # The recorder has stopped waiting, or will start a worker itself.
        os._exit(1)
    # Until now the output has gone to a file, which holds any warnings of the imports.
    with suppress(OSError):
        os.write(received.output, os.pread(2, MOST_BYTES, 0))
    for stream in (1, 2):
        os.dup2(received.output, stream)
    received.close()


if __name__ == "__main__":
    main()
