"""The lines by which a speed-up for a model is done by hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

TREE_MAP = "from torch.utils._pytree import tree_map_only"


class ModelLines(NamedTuple):
    once: Sequence[str] = ()
    """For the whole script, such as imports."""
    setup: Sequence[str] = ()
    """They wrap `fast`, the function that makes a training call."""
    before: Sequence[str] = ()
    """They change a call's `args` and `kwargs`."""
    after: Sequence[str] = ()
    """They change its `output`."""


def for_each_output(function: str) -> str:
    return f"output = tree_map_only(torch.Tensor, {function}, output)"
