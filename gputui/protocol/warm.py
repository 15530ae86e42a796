"""What a recorder and the warm worker say to each other.

The recorder sends a ForkRequest, with two descriptors: a socket for the answers, and the file for the output.
The new worker answers with its id and that of its keeper, and the keeper later with the worker's exit code.
If the socket closes before the first answer, nothing was started.
"""

from __future__ import annotations

import json
import socket
from typing import NamedTuple

MOST_BYTES = 1 << 16
OUTDATED = 75
"""The exit code of a warm worker whose packages have changed since it imported them."""


class ForkRequest(NamedTuple):
    meta_path: str
    cwd: str
    variables: dict[str, str]
    """Those of gputui's own variables that differ from run to run."""
    needs_transformers: bool

    def encoded(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decoded(cls, data: bytes) -> ForkRequest:
        return cls(*json.loads(data))


def connected_pair() -> tuple[socket.socket, socket.socket]:
    """Two sockets that keep messages apart, and that tell when the other end has closed."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
