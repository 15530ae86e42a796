"""Ordering a worker from the warm worker. It comes before the recorder's own imports, so it needs few."""

import os
import socket
from pathlib import Path

from gputui.config.schema import schema_of
from gputui.protocol import variables
from gputui.protocol.warm import Order, connected_pair
from gputui.recorder.spawn import own_variables
from gputui.runs.folder import RunFolder


def order_a_worker(folder: RunFolder, pipe: Path, output: int) -> socket.socket | None:
    """Returns the socket for the answers, or None if the run has no warm worker."""
    if (descriptor := os.environ.pop(variables.WARM_WORKER, None)) is None:
        return None
    needs_transformers = schema_of(folder.meta.config.workload).needs_transformers
    try:
        order = Order(str(folder.meta_path), os.getcwd(), own_variables(folder, pipe), needs_transformers)
        answers, theirs = connected_pair()
        with theirs, socket.socket(fileno=int(descriptor)) as orders:
            socket.send_fds(orders, [order.encoded()], [theirs.fileno(), output])
    except OSError:
        return None
    return answers
