"""The stdin of a command that was started in the app."""

import os
from contextlib import suppress

from gputui.runs.folder import END_OF_INPUT, RunFolder
from gputui.runs.tail import Tail


class Keyboard:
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
