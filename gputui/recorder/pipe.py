"""The FIFO on which a job's records reach the recorder, and the temporary folder that holds it.

That folder may be cleaned away at any time, so the recorder remembers what it has seen there. It does not
make the folder again unasked, as that could fail an `rm -r` of the job's. A process that needs the folder
makes it, and the recorder then adds a new FIFO.
"""

import fcntl
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from gputui import events
from gputui.protocol.requests import REQUESTS_FILE
from gputui.protocol.scratch import OpenAccount, exit_file, open_accounts

_CAPACITY_BYTES = 1 << 20
_FRAME = re.compile(rb"(\d+)([+=])")


class Pipe:
    """The pipe from the workload.

    It is a named FIFO, as inherited descriptors do not reach torchrun's ranks.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptors: dict[int, bytes] = {}
        """Each with the start of a line that has not ended. Each cleaning of the folder adds one."""
        self._parts: defaultdict[bytes, list[bytes]] = defaultdict(list)
        self.make()

    def make(self) -> None:
        os.mkfifo(self.path, 0o600)
        # Opened for writing too, so that it never reads as ended between two writers.
        descriptor = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)
        with suppress(OSError, AttributeError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _CAPACITY_BYTES)
        self.descriptors[descriptor] = b""

    def ask(self, request: str) -> None:
        """Sends a request to every rank, whose probe watches a file beside the pipe for new lines."""
        with suppress(OSError):
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with self.path.with_name(REQUESTS_FILE).open("a") as file:
                file.write(request + "\n")

    def records(self) -> Iterator[bytes]:
        """The records that are complete. Each comes as lines of `PID+part`, then `PID=last part`."""
        lines: list[bytes] = []
        for descriptor, unfinished in self.descriptors.items():
            with suppress(BlockingIOError):
                data = unfinished + os.read(descriptor, _CAPACITY_BYTES)
                *whole, self.descriptors[descriptor] = data.split(b"\n")
                lines += whole
        for line in lines:
            if frame := _FRAME.match(line):
                self._parts[frame[1]].append(line[frame.end() :])
                if frame[2] == b"=":
                    yield b"".join(self._parts.pop(frame[1]))


class ScratchFolder:
    def __init__(self) -> None:
        # Not in the run folder: a network file system may not have FIFOs.
        self.path = Path(tempfile.mkdtemp(prefix="gputui-"))
        with suppress(OSError):  # systemd's cleaning leaves a locked folder alone.
            fcntl.flock(os.open(self.path, os.O_RDONLY), fcntl.LOCK_SH)
        self.pipe = Pipe(self.path / "pipe")
        self._opened: set[OpenAccount] = set()
        self._closed: set[tuple[int, int]] = set()
        self._exit_files: dict[int, int] = {}
        """By process, the descriptors of those that may yet be written."""
        self._exit_codes: dict[int, int] = {}
        self._lacked_the_pipe = False

    def poll(self) -> None:
        """Call it several times a second."""
        with suppress(OSError):
            lacks_the_pipe = not self.pipe.path.exists() and self.path.stat().st_uid == os.getuid()
            if lacks_the_pipe and self._lacked_the_pipe:  # The first time, the cleaning may be under way.
                self.pipe.make()
            self._lacked_the_pipe = lacks_the_pipe
            for account in set(open_accounts(str(self.path))) - self._opened:
                self._opened.add(account)
                if account.process not in self._exit_files:
                    path = self.path / exit_file(account.process)
                    self._exit_files[account.process] = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
        for process in [process for process in self._exit_files if not psutil.pid_exists(process)]:
            self._exit_codes[process] = self.exit_code_of(process)
            os.close(self._exit_files.pop(process))

    def note_closed(self, account: events.Account) -> None:
        self._closed.add((account.process, round(1000 * account.began)))

    def open_accounts(self) -> list[OpenAccount]:
        """Those of the processes that have trained, and have not said that they have sent everything."""
        self.poll()
        return sorted(
            account for account in self._opened if (account.process, account.began_ms) not in self._closed
        )

    def exit_code_of(self, process: int) -> int:
        """What a process that has trained has left, or 0."""
        written = os.pread(self._exit_files[process], 1, 0) if process in self._exit_files else b""
        with suppress(OSError):
            written = written or (self.path / exit_file(process)).read_bytes()
        return written[0] if written else self._exit_codes.get(process, 0)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)  # A process that was left running may still write there.
