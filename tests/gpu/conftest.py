"""The GPU tests share the card, apart from those marked `alone`: another process changes what they find."""

import fcntl

import pytest


@pytest.fixture(autouse=True)
def turn_on_the_card(request, tmp_path_factory):
    # The workers of pytest-xdist each have a base folder, inside one that they share.
    folder = tmp_path_factory.getbasetemp().parent
    with (folder / "gpu.lock").open("w") as card:
        # A test waits for the card at the head of a queue, or those that share it might never all be gone.
        with (folder / "gpu-queue.lock").open("w") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(card, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        yield
