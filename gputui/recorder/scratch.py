"""The recorder's folder in the temporary one, which holds the pipe. It may be cleaned away at any time.

So the recorder remembers what it has seen there. It does not make the folder again unasked, as that could
fail an `rm -r` of the job's. A process that needs the folder makes it, and the recorder then adds a new pipe.
"""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from gputui import events
from gputui.protocol.scratch import OpenAccount, exit_file, open_accounts
from gputui.recorder.pipe import Pipe


class Scratch:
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

    def look(self) -> None:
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
        self.look()
        return sorted(one for one in self._opened if (one.process, one.began_ms) not in self._closed)

    def exit_code_of(self, process: int) -> int:
        """What a process that has trained has left, or 0."""
        written = os.pread(self._exit_files[process], 1, 0) if process in self._exit_files else b""
        with suppress(OSError):
            written = written or (self.path / exit_file(process)).read_bytes()
        return written[0] if written else self._exit_codes.get(process, 0)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)  # A process that was left running may still write there.
