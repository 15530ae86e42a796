"""Connecting a watched script to its recorder. Only one process at a time may report as a given rank."""

from __future__ import annotations

import fcntl
import os
import sys

from gputui.probe.sender import Sender
from gputui.protocol import variables


def rank_and_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "LOCAL_RANK" in os.environ and "RANK" in os.environ:
        return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))
    return 0, 1


def in_data_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def connect() -> Sender:
    return Sender(os.environ[variables.PIPE], rank_and_size()[0])


def claim_rank(sender: Sender) -> int | None:
    """Locks this process's rank.

    Returns how many steps earlier processes ran as that rank, or None if another is running as it now.
    """
    path = os.path.join(os.path.dirname(os.environ[variables.PIPE]), f"rank.{rank_and_size()[0]}")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        # A POSIX lock, which forked DataLoader workers do not inherit.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        return None
    sender.on_sent = lambda step: os.pwrite(descriptor, b"%20d" % step, 0)
    return int(os.read(descriptor, 20) or 0)
