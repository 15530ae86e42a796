"""Cases that the oldest torch cannot run, with or without gputui."""

from importlib.metadata import version

import pytest


def not_on_torch_2_6(*values, reason):
    """A case for `parametrize`."""
    is_oldest = version("torch").startswith("2.6.")
    return pytest.param(*values, marks=pytest.mark.skipif(is_oldest, reason=f"on torch 2.6, {reason}"))
