"""Whether a sampler gives the same indices, and leaves the same random state, if it is read further ahead."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from gputui.speedups.data import fingerprints
from gputui.speedups.data.dataset_watch import DatasetWatch, VolatileMembers
from gputui.speedups.data.generators import Generators

_BATCHES_TO_WATCH = 4


def _nested(sampler: Any) -> list[Any]:
    """A sampler, and those that it wraps."""
    members = getattr(sampler, "__dict__", {})
    inner = [members[name] for name in ("batch_sampler", "sampler") if members.get(name) is not None]
    return [sampler, *(part for member in inner for part in _nested(member))]


def batches_safe_to_read_ahead(sampler: Any) -> float:
    """A RandomSampler that was given a generator draws from it again as it ends."""
    if any(getattr(part, "generator", None) is not None for part in _nested(sampler)):
        try:
            return len(sampler) - 1
        except TypeError:
            return math.inf
    return math.inf


class SamplerWatch:
    def __init__(self) -> None:
        self.is_watching = False
        self.why_not_ahead: str | None = None
        self._batches = 0
        self._watch: DatasetWatch | None = None

    def has_seen_enough(self) -> bool:
        """It starts to watch when it is first asked."""
        self.is_watching = self._batches < _BATCHES_TO_WATCH
        return not self.is_watching

    def next_index(self, sampler: Any, indices: Iterator[Any], *, is_first: bool) -> Any:
        if is_first:  # It shuffles now, however far it is read ahead.
            self._watch = None
            return next(indices)
        if self._watch and (change := self._watch.change()) and change.reaches_the_samples:
            self.why_not_ahead = "the script steers its sampler from batch to batch"
        generators = Generators([])
        states = generators.states()
        index = next(indices)
        if generators.states() != states:
            self.why_not_ahead = "its sampler draws from the script's generators for each batch"
        own = [part for part in _nested(sampler) if fingerprints.is_a_class_of_the_users(type(part))]
        self._watch = DatasetWatch(own, VolatileMembers())
        self._batches += 1
        self.is_watching = self._batches < _BATCHES_TO_WATCH
        return index
