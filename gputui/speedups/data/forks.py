"""Runs a function in a fork of the script's process, where reading a dataset leaves no trace in the script.

Whatever it draws, opens, counts or prints stays in the fork, and the script never has to wait for it.
"""

from __future__ import annotations

import fcntl
import gc
import mmap
import os
import pickle
import signal
import stat
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import torch

from gputui.protocol.failures import one_line

Result = TypeVar("Result")
_MOST_RESULT_BYTES = 1 << 20
_POLL_S = 0.002
_DESCRIPTORS = "/proc/self/fd"
_parent: int | None = None
"""Only set in a fork."""


class ForkError(Exception):
    """The function gave no result. The message says why, in words for the user."""


class Fork(Generic[Result]):
    """It is killed when it is dropped."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self._memory = mmap.mmap(-1, _MOST_RESULT_BYTES)
        self._has_ended = False
        parent = os.getpid()
        self._process = os.fork()
        if not self._process:
            self._run(function, parent)
        self._kill = weakref.finalize(self, _kill, self._process, parent)

    def _run(self, function: Callable[[], Result], parent: int) -> None:
        try:
            try:
                _leave_the_script(parent)
                outcome = pickle.dumps((function(), None))
            except Exception as error:
                words = str(error) if isinstance(error, ForkError) else f"reading raised {one_line(error)}"
                outcome = pickle.dumps((None, words))
            self._memory.write(outcome)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)  # No hook of the script's or the probe's runs at this exit.

    def has_ended(self, patience_s: float = 0) -> bool:
        deadline = time.monotonic() + patience_s
        while not self._has_ended:
            try:
                self._has_ended = bool(os.waitpid(self._process, os.WNOHANG)[0])
            except ChildProcessError:  # The script collects all its children.
                self._has_ended = True
            if self._has_ended:
                self._kill.detach()
            elif time.monotonic() >= deadline:
                break
            else:
                time.sleep(_POLL_S)
        return self._has_ended

    def result(self) -> Result:
        """Call it once the fork has ended."""
        try:
            outcome: tuple[Result, str | None] = pickle.loads(self._memory)
        except pickle.UnpicklingError:
            raise ForkError("a process that read its dataset died") from None
        if outcome[1] is not None:
            raise ForkError(outcome[1])
        return outcome[0]


def is_inside() -> bool:
    return _parent is not None


def is_abandoned() -> bool:
    """In a fork, whether the process that wants its result has gone."""
    return os.getppid() != _parent


def _kill(process: int, parent: int) -> None:
    with suppress(OSError):
        if os.getpid() == parent and not os.waitpid(process, os.WNOHANG)[0]:
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)


def _leave_the_script(parent: int) -> None:
    global _parent
    _parent = parent
    gc.freeze()  # The script's garbage may have finalizers, such as one that removes a temporary folder.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    torch.set_num_threads(1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor, mode in _descriptors():
        # To talk on the script's connection to a database would garble it for the script.
        if descriptor <= 2 or stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode) or _only_writes(descriptor):
            os.dup2(nowhere, descriptor)
    reopen_files()


def reopen_files() -> None:
    """A fork shares its position in each open file with its parent, so each would move the other's."""
    for descriptor, mode in _descriptors():
        if descriptor > 2 and stat.S_ISREG(mode) and not _only_writes(descriptor):
            with suppress(OSError):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor)
                os.close(own)


def _only_writes(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY


def _descriptors() -> list[tuple[int, int]]:
    """Each that is open, with the mode of its file."""
    found = []
    for name in os.listdir(_DESCRIPTORS if os.path.isdir(_DESCRIPTORS) else "/dev/fd"):
        with suppress(OSError):  # That of the listing itself.
            found.append((int(name), os.fstat(int(name)).st_mode))
    return found
