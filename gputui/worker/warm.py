"""The warm worker: it makes a worker's imports once, and forks a fresh worker for each order.

Its arguments are the descriptor of the socket for orders, and the id of the viewer, with which it dies.

    viewer ── this process, with torch ── keeper ── worker
              └── a fork, with transformers too ── keeper ── worker

There are two, so that a workload that needs only torch neither waits for transformers nor meets it. A keeper
has a session of its own, so its worker outlives the viewer. It reports the worker's exit code, and adopts its
orphans, as a recorder does for a worker that it has started itself.

Neither of the two ever touches a GPU: CUDA cannot be used in a fork of a process that has.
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


class Received(NamedTuple):
    order: ForkRequest
    answers: socket.socket
    output: int

    def close(self) -> None:
        self.answers.close()
        os.close(self.output)


class SecondStage:
    """The fork that imports transformers, as the first process sees it."""

    def __init__(self, pid: int, orders: socket.socket) -> None:
        self.pid: int | None = pid
        self.orders = orders
        self._was_asked = False

    def take(self, received: Received) -> bool:
        """Passes an order on. Returns False if the fork has ended."""
        self._signal(signal.SIGCONT)
        self._was_asked = True
        try:
            descriptors = [received.answers.fileno(), received.output]
            socket.send_fds(self.orders, [received.order.encoded()], descriptors)
        except OSError:
            return False
        return True

    def pause(self) -> None:
        """Suspends its imports while a run is timed, unless they are done or a run waits for them."""
        if not self._was_asked and not select.select([self.orders], [], [], 0)[0]:
            self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        if self.pid is not None:
            os.kill(self.pid, number)


def main() -> NoReturn:
    orders = socket.socket(fileno=int(sys.argv[1]))
    linux.die_with_parent(int(sys.argv[2]))
    imports.import_torch()
    imports.import_for_optimizers()
    forking.check_safe()
    first_pid, (ours, theirs) = os.getpid(), connected_pair()
    if pid := os.fork():
        theirs.close()
        received = _serve(orders, SecondStage(pid, ours))
    else:
        linux.die_with_parent(first_pid)
        orders.close()
        ours.close()
        imports.import_transformers()
        imports.import_the_presets_models()
        forking.check_safe()
        theirs.send(b"ready")
        received = _serve(theirs, None)
    _keep_a_worker(received.answers)
    _become_the_worker(received)
    process.run_and_exit(received.order.meta_path, warm_start=True)


def _serve(orders: socket.socket, second: SecondStage | None) -> Received:
    """Forks a keeper for each order. It returns only in a keeper."""
    sources, keepers = forking.Sources(), set[int]()
    woken, wake = connected_pair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        ready = select.select([orders, woken], [], [])[0]
        if woken in ready:
            woken.recv(MOST_BYTES)
            ended = _collect_children()
            keepers -= ended
            if second and second.pid in ended:
                second.pid = None
            if second and ended and not keepers:
                second.resume()
        if orders not in ready:
            continue
        received = _receive(orders)
        if sources.have_changed():
            os._exit(OUTDATED)
        if not (second and received.order.needs_transformers and second.take(received)):
            if second:
                second.pause()
            if not (pid := os.fork()):
                break
            keepers.add(pid)
        received.close()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for one in (orders, woken, wake, *([second.orders] if second else [])):
        one.close()
    return received


def _receive(orders: socket.socket) -> Received:
    data, descriptors, _, _ = socket.recv_fds(orders, MOST_BYTES, 2)
    if not data:
        os._exit(0)
    return Received(ForkRequest.decoded(data), socket.socket(fileno=descriptors[0]), descriptors[1])


def _collect_children() -> set[int]:
    ended = set()
    with suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.add(pid)
    return ended


def _keep_a_worker(answers: socket.socket) -> None:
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


def _become_the_worker(received: Received) -> None:
    """Gives this process all that a worker gets from its recorder."""
    order = received.order
    os.setpgrp()
    os.environ.update(order.variables)
    sys.argv[1:] = [order.meta_path]
    forking.reseed()
    try:
        os.chdir(order.cwd)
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
