"""A loader's workers, made to read the batches that they are asked for rather than those of a sampler."""

from __future__ import annotations

import atexit
import functools
import os
import pickle
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from gputui.protocol.failures import reraise_if_the_scripts
from gputui.speedups.data import batches, forks, stores
from gputui.speedups.data.generators import Generators
from gputui.speedups.data.reader import Reader
from gputui.speedups.data.survey import Survey
from gputui.speedups.data.waits import Waits
from gputui.torch_private import loaders as private
from gputui.torch_private.progress import requested_batches

USUAL_PREFETCH = 2
_LOOK_FOR_DEATHS_S, _LEAST_TIMEOUT_S = 1, 120
_MOST_PICKLED_BYTES = 256_000
"""A smaller batch comes through the pipe. Shared memory costs the loop about 0.3 ms for each tensor."""
_MOST_FOR_ONE_THREAD = 32_768
"""torch copies more elements with all its threads. While workers fill the cores, that takes milliseconds."""
_endings: weakref.WeakKeyDictionary[Pool, Callable[[], object]] = weakref.WeakKeyDictionary()
_inherited: list[Any] = []


class Pool:
    """Batches are taken in the order in which they were requested."""

    def __init__(self, iterator: Any, capacity: int, take: Callable[[Any], Any] = private.next_data) -> None:
        self.iterator, self.capacity, self._take = iterator, capacity, take
        private.set_indices_left(iterator, iter(()))

    @property
    def pending(self) -> int:
        return requested_batches(self.iterator)

    def request(self, index: Any) -> None:
        private.request_batch(self.iterator, index)

    def take(self) -> Any:
        return self._take(self.iterator)


def like_the_scripts(reader: Reader, seed: int, *, pins: bool) -> Pool:
    pool = Pool(_start(reader, reader.workers, seed, pins, reader.start_worker), reader.read_ahead)
    _end_workers_with(pool)
    return pool


def suits_the_pipe(survey: Survey) -> bool:
    """The loop itself unpickles and pins such a batch."""
    return survey.batch_bytes <= _MOST_PICKLED_BYTES and survey.most_elements < _MOST_FOR_ONE_THREAD


class AddedPool(Pool):
    """The workers that gputui adds. They stay from one pass to the next."""

    def __init__(self, reader: Reader, count: int, seed: int, *, pins: bool, survey: Survey) -> None:
        began = time.monotonic()
        self._is_pickled, self._pins = suits_the_pipe(survey), pins
        if self._is_pickled:
            reader, pins = reader._replace(collate=functools.partial(_pickled_batch, reader.collate)), False
        iterator = _start(reader, count, seed, pins, functools.partial(_start_worker, reader.start_worker))
        private.keep_deaths_quiet(iterator)
        private.set_timeout(iterator, _LOOK_FOR_DEATHS_S)
        self._timeout_s = max(_LEAST_TIMEOUT_S, 100 * survey.read_s)
        super().__init__(iterator, count * (reader.prefetch_factor or USUAL_PREFETCH))
        _end_workers_with(self)
        self.count, self.waits, self.start_s = count, Waits(count), time.monotonic() - began
        self._copies = not (reader.workers or private.pins(iterator))

    def take(self) -> Any:
        batch = self._receive()
        if self._is_pickled:
            batch = pickle.loads(batch)
            return private.pinned(batch) if self._pins else batch
        if self._copies:  # A script that keeps its batches would run out of shared memory, or of open files.
            for tensor in batches.tensors_in(batch):
                tensor.data = tensor.data.clone()
        return batch

    def _receive(self) -> Any:
        """torch looks whether its workers live only when a wait has timed out."""
        pending, deadline = self.pending, time.monotonic() + self._timeout_s
        while True:
            try:
                return super().take()
            except RuntimeError as error:
                reraise_if_the_scripts(error)
                has_only_timed_out = self.pending == pending and error.__cause__ is None
                if not has_only_timed_out or time.monotonic() > deadline:
                    raise

    def forget_requests(self) -> None:
        for _ in range(self.pending):
            self._receive()


def _pickled_batch(collate: Callable[[Any], Any], samples: Any) -> bytes:
    return stores.pickled(collate(samples))


def _start_worker(scripts_own: Callable[[int], None] | None, number: int) -> None:
    """Each worker would otherwise draw the same numbers from its copy of a dataset's generator."""
    forks.reopen_files()
    if worker := torch.utils.data.get_worker_info():
        Generators([worker.dataset]).reseed(worker.seed)
    if scripts_own:
        scripts_own(number)


def _start(reader: Reader, count: int, seed: int, pins: bool, start: Callable[[int], None] | None) -> Any:
    """Its iterator is never asked with `next`, so the probe does not take it for one of the script's."""
    loader = private.with_settings(
        DataLoader(
            reader.dataset, 1 if reader.makes_batches else None, sampler=[], collate_fn=reader.collate
        ),
        num_workers=count,
        prefetch_factor=reader.prefetch_factor or USUAL_PREFETCH,
        persistent_workers=True,
        pin_memory=pins,
        worker_init_fn=start,
        generator=torch.Generator(torch.get_default_device()).manual_seed(seed),
    )
    loader.multiprocessing_context = reader.context
    return private.WorkersIterator(loader)


def _end_workers_with(pool: Pool) -> None:
    """Left to the garbage collector, or before torch 2.13 to the exit, each worker can take 5 s to end."""
    _endings[pool] = weakref.finalize(pool, _end, pool.iterator, os.getpid())
    atexit.unregister(_end_all)
    atexit.register(_end_all)  # After torch's own function, and so run before it.


def _end(iterator: Any, process: int) -> None:
    if process == os.getpid():
        private.end_workers(iterator)
    else:
        _inherited.append(iterator)  # If a fork freed it, it would end the workers of its parent.


def _end_all() -> None:
    for end in list(_endings.values()):
        end()
