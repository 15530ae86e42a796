"""The recorder's end of the pipe."""

import fcntl
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gputui.protocol.requests import REQUESTS_FILE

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
