"""Starts and stops the viewer's warm worker, which gputui/worker/warm.py describes."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress

from gputui.config.run_config import Config
from gputui.interpreter import python_module
from gputui.protocol import resources, variables
from gputui.protocol.warm import OUTDATED, connected_pair
from gputui.units import GB

_MIN_FREE_RAM_BYTES = 2 * GB
"""With less, its imports could be what makes the system kill somebody's job."""


def can_serve(config: Config) -> bool:
    """Whether the run's worker can be a fork. torchrun and nsys have to start theirs."""
    return config.traits.has_worker and not config.nproc and config.profile.kind != "nvtx"


class WarmWorker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._requests: socket.socket | None = None
        self._environment: dict[str, str] = {}

    def start(self) -> None:
        """Starts it, unless it is there or has given up. Call it on the main thread, with which it dies."""
        if self._process and (self._process.poll() == OUTDATED or self._environment != os.environ):
            self.stop()
        if self._process or sys.platform != "linux" or os.environ.get(variables.COLD):
            return
        if resources.spare_ram_bytes() < _MIN_FREE_RAM_BYTES:
            return
        self._environment = dict(os.environ)
        environment = self._environment | {"PYTHONUNBUFFERED": "1"}
        environment.pop(variables.WATCH, None)
        with suppress(OSError), tempfile.TemporaryFile() as output:
            self._requests, theirs = connected_pair()
            with theirs:
                self._process = subprocess.Popen(
                    [*python_module("gputui.worker.warm"), str(theirs.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                    env=environment,
                )

    def stop(self) -> None:
        """Ends it. The runs that came from it go on."""
        if self._process and self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        if self._requests:
            self._requests.close()
        self._process = self._requests = None

    def socket_for(self, config: Config, environment: Mapping[str, str]) -> int | None:
        """A new descriptor to send a request to, or None if the run has to start cold.

        Imports read the environment, so the run's must be the one that they were made in.
        """
        if not (self._process and self._requests and self._process.poll() is None):
            return None
        return (
            os.dup(self._requests.fileno())
            if can_serve(config) and environment == self._environment
            else None
        )


WARM_WORKER = WarmWorker()
"""This viewer's. Every run that it starts uses it, if it is there."""
