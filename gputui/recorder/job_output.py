"""The pipe that is a job's stdout and stderr, and the relay that stores what comes through it."""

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
from gputui.recorder.relay import ALL_STORED, PIPE_BYTES
from gputui.runs.folder import RunFolder

_PATIENCE_S = 30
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
        command = shlex.join([*python_module("gputui.recorder.relay", is_bare=True), str(path)])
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

    def wait_until_stored(self, meanwhile: Callable[[], object]) -> bool:
        """Says whether all that the job has written so far is."""
        deadline = time.monotonic() + _PATIENCE_S
        with suppress(OSError):
            self._relay.send(b"?")
            while time.monotonic() < deadline:
                if select.select([self._relay], [], [], 0.5)[0]:
                    return self._relay.recv(1) == ALL_STORED
                meanwhile()
        return False
