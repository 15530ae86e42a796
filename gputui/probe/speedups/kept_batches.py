"""Noticing that a script keeps its batches, which is harmless only as long as its loader has no workers."""

from __future__ import annotations

import math
import resource
import weakref
from collections.abc import Mapping
from typing import Any

import torch

_FOLLOWED_FETCHES = (3, 4, 5)
_STEPS_TO_LET_GO = 10


class KeptBatches:
    """Whether the script holds on to its batches, as itertools.cycle does. It follows a few early ones."""

    def __init__(self) -> None:
        self._batches: list[list[weakref.ref[torch.Tensor]]] = []
        self._steps_then = 0
        self._would_be_pinned = torch.cuda.is_initialized()

    def note(self, fetch: int, batch: Any, steps_made: int) -> None:
        """Only its outermost tensors count. Those in a list of samples may belong to the dataset."""
        if fetch not in _FOLLOWED_FETCHES:
            return
        is_a_sequence = isinstance(batch, (list, tuple))
        values = batch.values() if isinstance(batch, Mapping) else batch if is_a_sequence else [batch]
        self._batches.append([weakref.ref(one) for one in values if isinstance(one, torch.Tensor)])
        self._steps_then = steps_made

    def why_no_workers(self, steps_made: int, most_batches: int | None) -> str | None:
        """`most_batches` is how many it might come to hold, if there is an end to that."""
        if len(self._batches) < len(_FOLLOWED_FETCHES) or steps_made < self._steps_then + _STEPS_TO_LET_GO:
            return None
        alive = [{id(one()) for one in batch if one() is not None} for batch in self._batches]
        constants = set.intersection(*alive)
        kept = min(len(batch - constants) for batch in alive)
        if kept and all(one() is not None for batch in self._batches for one in batch):
            return "the script keeps its batches, as itertools.cycle does, so they would fill shared memory"
        # A pinned batch is a copy, which holds no file open.
        if kept and not self._would_be_pinned and kept * (most_batches or math.inf) > _most_files() / 2:
            return "the script keeps a part of each batch, and each from a worker would hold a file open"
        return None


def _most_files() -> float:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit
