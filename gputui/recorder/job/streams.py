"""A job's standard streams: the pipe to the relay that stores its output, and stdin typed in the app."""

import fcntl
import os
import select
import shlex
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from gputui.interpreter import python_module
from gputui.recorder.job.relay import ALL_STORED, PIPE_BYTES
from gputui.runs.folder import END_OF_INPUT, RunFolder
from gputui.runs.tail import Tail

_TIMEOUT_S = 30
# The shell puts the relay in the background, so that it is no child of the recorder's and no part of the job.
# If even the relay is killed, `cat` takes over. The shell's own command line names nothing that a `pkill`
# would look for.
_SHELL_LINE = """
trap '' HUP INT QUIT TERM USR1 USR2
exec 3<&0
{ eval "$RELAY" || { exec >/dev/null; cat >>"$FILE"; exec cat; }; } <&3 &
"""


class JobOutput:
    def __init__(self, folder: RunFolder, node: int) -> None:
        """Call it before the recorder adopts orphans."""
        path = folder.output_path(node)
        reading, self.descriptor = os.pipe()
        with suppress(OSError, AttributeError):
            fcntl.fcntl(reading, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        self._relay, theirs = socket.socketpair()
        command = shlex.join([*python_module("gputui.recorder.job.relay", is_bare=True), str(path)])
        with theirs:
            subprocess.run(
                ["/bin/sh", "-c", _SHELL_LINE],
                stdin=reading,
                stdout=theirs.fileno(),
                env=os.environ | {"RELAY": command, "FILE": str(path)},
                cwd="/",
                start_new_session=True,
                check=True,
            )
        os.close(reading)
        self.inode = os.fstat(self.descriptor).st_ino
        folder.note_output_pipe(node, self.inode)

    def wait_until_stored(self, on_wait: Callable[[], object]) -> bool:
        """Says whether all that the job has written so far is."""
        deadline = time.monotonic() + _TIMEOUT_S
        with suppress(OSError):
            self._relay.send(b"?")
            while time.monotonic() < deadline:
                if select.select([self._relay], [], [], 0.5)[0]:
                    return self._relay.recv(1) == ALL_STORED
                on_wait()
        return False


class TypedInput:
    """Moves the lines that a viewer leaves in the run folder into a pipe."""

    def __init__(self, folder: RunFolder) -> None:
        self.stdin, ours = os.pipe()
        os.set_blocking(ours, False)
        self._pipe: int | None = ours
        self._path = folder.input_path
        self._typed = Tail(self._path)
        self._unwritten = b""
        self._ending = False

    def pass_on(self) -> None:
        if self._pipe is None:
            return
        for line in self._typed.lines():
            self._ending = self._ending or line == END_OF_INPUT.encode()
            if not self._ending:
                self._unwritten += line + b"\n"
        if self._unwritten:
            with suppress(BlockingIOError):
                self._unwritten = self._unwritten[os.write(self._pipe, self._unwritten) :]
        if self._ending and not self._unwritten:
            os.close(self._pipe)
            self._pipe = None

    def forget(self) -> None:
        """Removes what was typed from the run folder, since it may be a password."""
        with suppress(OSError):
            self._path.unlink()
