"""A process's count of its backward passes and updates. A PASS needs every account closed and balanced."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from gputui.probe.transport import link
from gputui.probe.transport.sender import Sender
from gputui.protocol.scratch import OpenAccount


class Ledger:
    """It is open from the first sign of training, as a file that the recorder finds if the process dies."""

    def __init__(self, sender: Sender) -> None:
        self.passes = 0
        self.updates = 0
        self.unread_passes = 0
        """Backward passes whose loss could not be read."""
        self.blind_updates = 0
        """Updates of the weights for which no loss was seen."""
        self.passes_at_compiling: int | None = None
        """The count when a pass was last compiled. If it never rises again, the training went on unseen."""
        self.nan_weights = False
        """Whether a weight was NaN at the end. No later loss may have shown that."""
        self._sender = sender
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        attempt = int(restarts) if restarts.isdecimal() else 0
        self._open = OpenAccount(os.getpid(), sender.rank, attempt, int(1000 * time.time()))
        self._path = link.beside_the_pipe(self._open.file_name)
        os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))

    def close(self, *, complete: bool, patience_s: float) -> None:
        """Sends the counts behind all else. If the recorder does not take them in time, it stays open.

        `complete` says that every value has come back from the device.
        """
        if self.passes_at_compiling == self.passes:
            self.unread_passes += 1
        self._sender.send(
            "account",
            process=self._open.process,
            attempt=self._open.attempt,
            began=self._open.began_ms / 1000,
            program=link.program_id(),
            script=link.script_id(),
            complete=complete,
            nan_weights=self.nan_weights,
            passes=self.passes,
            updates=self.updates,
            unread_passes=self.unread_passes,
            blind_updates=self.blind_updates,
        )
        if self._sender.flush(patience_s):
            with suppress(FileNotFoundError):
                os.unlink(self._path)
