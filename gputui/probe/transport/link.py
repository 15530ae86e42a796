"""Connecting a watched script to its recorder. Only one process at a time may send steps as a given rank."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import sys
import time
import zlib
from contextlib import suppress
from typing import TYPE_CHECKING

from gputui.protocol import scratch, variables
from gputui.torch_tools.process import rank_and_size

if TYPE_CHECKING:
    from gputui.probe.transport.sender import Sender

_OLDEST_PYTHON = (3, 9)
_PACKAGE = os.path.normpath(os.path.join(__file__, "../../.."))
_NEW_PIPE_PATIENCE_S = 2
_has_given_up = False


def program_id() -> int:
    """A number that is the same for two processes only if their command lines are."""
    return zlib.crc32(ascii(sys.argv).encode())


def script_id() -> int | None:
    """The same for their scripts alone. None for code that is not in a file, as with `python -c`."""
    script = sys.argv[0] if sys.argv else ""
    return None if script in ("", "-", "-c") else zlib.crc32(ascii(script).encode())


def beside_the_pipe(name: str) -> str:
    """If the folder has been cleaned away, this makes it again."""
    folder = os.path.dirname(os.environ[variables.PIPE])
    os.makedirs(folder, 0o700, exist_ok=True)
    return os.path.join(folder, name)


def show_arrival() -> None:
    """Maps the file that tells the recorder that the probe is in this process."""
    if sys.version_info >= _OLDEST_PYTHON:
        with open(os.path.join(_PACKAGE, scratch.ARRIVED_FILE), "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        # It must outlast the interpreter's shutdown, as torch's libraries do.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(mapping))


def connect(rank: int | None = None) -> Sender:
    from gputui.probe.transport.sender import Sender

    path = os.environ[variables.PIPE]
    if not (os.path.exists(path) or _has_given_up):
        _wait_for_a_new_pipe(path)
    return Sender(path, rank_and_size()[0] if rank is None else rank)


def _wait_for_a_new_pipe(path: str) -> None:
    """The recorder makes one once the folder is there again, unless it has ended."""
    global _has_given_up
    beside_the_pipe("")
    deadline = time.monotonic() + _NEW_PIPE_PATIENCE_S
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.02)
    if not os.path.exists(path):
        _has_given_up = True
        os.rmdir(os.path.dirname(path))


class RankClaim:
    """The right to send steps as a rank. Its file holds the number of the last step that was sent."""

    def __init__(self, rank: int, descriptor: int) -> None:
        self._rank, self._descriptor = rank, descriptor
        self.earlier_steps = int(os.read(descriptor, 20) or 0)

    @classmethod
    def take(cls, rank: int) -> RankClaim | None:
        """Claims a rank. Returns None if another process is running as that rank now."""
        descriptor = os.open(beside_the_pipe(f"rank.{rank}"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            # A POSIX lock, which forked DataLoader workers do not inherit.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            return None
        return cls(rank, descriptor)

    def note_sent(self, step: int) -> None:
        with suppress(OSError):  # A full disk must not end the sending.
            os.pwrite(self._descriptor, b"%20d" % step, 0)

    def release(self) -> None:
        was_cleaned_away = not os.fstat(self._descriptor).st_nlink
        if was_cleaned_away and (again := RankClaim.take(self._rank)):
            again.note_sent(int(os.pread(self._descriptor, 20, 0) or 0))
            again.release()
        os.close(self._descriptor)
