"""The GPU tests take turns, since another process on the card changes what gputui finds."""

import fcntl

import pytest


@pytest.fixture(autouse=True)
def card_to_itself(tmp_path_factory):
    # The workers of pytest-xdist each have a base folder, inside one that they share.
    with (tmp_path_factory.getbasetemp().parent / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
