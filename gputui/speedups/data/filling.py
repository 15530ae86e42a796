"""Filling a store with every sample of a dataset, and comparing it with the dataset."""

from __future__ import annotations

import functools
import math
import os
from typing import Any, Union

from gputui.speedups.data import batches, forks
from gputui.speedups.data.forks import Fork, ForkError
from gputui.speedups.data.generators import Generators
from gputui.speedups.data.reader import Reader
from gputui.speedups.data.stores import ColumnStore, SampleStore
from gputui.speedups.data.survey import DRAWS, VARIES

Store = Union[ColumnStore, SampleStore]
_CHUNK = 61
"""Samples that are read together. No batch has that size, so a dataset that pads its batches shows."""
_CHUNKS_FOR_ONE_READ_TWICE = 32
_NICENESS = 10


def writers_for(size: int, most: int) -> int:
    return max(min(most, size // _CHUNK), 1)


def fill(reader: Reader, store: Store, size: int, writers: int, index: Any, *, is_long: bool) -> bool:
    """Says whether the batch of `index` then comes out right. It forks the writers, to spare the script."""
    if is_long:
        os.nice(_NICENESS)
    write = functools.partial(_write, reader, store, size, writers)
    for writer in [Fork(functools.partial(write, number)) for number in range(writers)]:
        while not writer.has_ended(patience_s=1):
            _stop_if_abandoned()
        writer.result()
    return matches_in_a_fork(reader, store, index)


def _write(reader: Reader, store: Store, size: int, writers: int, writer: int) -> None:
    reader.prepare_fork()
    generators = Generators([reader.dataset])
    states = generators.states()
    for turn, chunk in enumerate(range(writer, math.ceil(size / _CHUNK), writers)):
        _stop_if_abandoned()
        keys = range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, size))
        samples = reader.samples(list(keys))
        if turn % _CHUNKS_FOR_ONE_READ_TWICE == 0:
            if generators.states() != states:
                raise ForkError(DRAWS)
            if batches.digest(samples) != batches.digest(reader.samples(list(keys))):
                raise ForkError(VARIES)
        store.write(keys, samples, writer)
    if generators.states() != states:
        raise ForkError(DRAWS)


def _stop_if_abandoned() -> None:
    if forks.is_abandoned():
        raise ForkError("it was stopped")


def matches_in_a_fork(reader: Reader, store: Store, index: Any) -> bool:
    reader.prepare_fork()
    return matches(reader, store, index)


def matches(reader: Reader, store: Store, index: Any) -> bool:
    if isinstance(store, ColumnStore):
        return batches.digest(store.batch(index, pins=False)) == batches.digest(reader.batch(index))
    return batches.digest(store.samples(index)) == batches.digest(reader.samples(reader.keys(index)))
