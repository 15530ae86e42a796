"""One pass through a loader, in which each batch may come from the cache, added workers or the loader itself.

The script keeps the iterator that torch made, and its sampler is asked at the same moments as it is bare,
unless added workers read further ahead. Indices wait in one queue until their batch is given, so the way of
reading can change between any two batches, and none is lost or repeated.
"""

from __future__ import annotations

import copy
import itertools
import math
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.speedups.data import samplers, worker_pool
from gputui.speedups.data.cache import Cache
from gputui.speedups.data.supply import Supply
from gputui.speedups.data.worker_pool import AddedPool, Pool
from gputui.speedups.data.workers import Workers
from gputui.torch_private import loaders as private
from gputui.torch_private.core import LoaderIterator, sampler_of
from gputui.torch_private.progress import requested_batches
from gputui.torch_tools.patching import AnyFunction

_SENT = object()
"""In place of the indices that torch gave the script's workers before the pass was taken over."""
_NOTHING = object()
LATEST_INDEX = "_gputui_latest_index"
"""The attribute under which an iterator holds the indices that its workers were last given."""


class Pass:
    """It does not hold its iterator, whose workers must end as soon as the script drops it."""

    def __init__(self, supply: Supply, iterator: LoaderIterator) -> None:
        self.supply, self._source = supply, supply.source
        self._those_on = supply.those_on()
        self._latest_index: Any = None
        """The indices of some batch of the script's, to try the dataset with."""
        self.added: AddedPool | None = None
        self._own: Pool | None = None
        """The script's own workers, which are idle while the batches come from elsewhere."""
        self._sampler, self._pins = sampler_of(iterator), private.pins(iterator)
        self._seed = private.base_seed(iterator)
        self._indices: Iterator[Any] | None = None
        """None for as long as torch's own code runs the pass."""
        self._queue: deque[Any] = deque()
        """The indices of the batches to come. The first are with the script's workers, the next with ours."""
        self._with_own = self._with_added = self._given = self._taken_from_sampler = 0
        self._safe_to_read_ahead = math.inf
        self._late_error: Exception | None = None
        self._version = self._source.version
        self._waits = self._source.waits
        """Where the wait for the batch under way belongs."""
        self._left_at: float | None = None
        self._has_ended = False

    def __del__(self) -> None:
        self._give_back_the_workers()
        self.supply.pass_ended(math.inf if self._has_ended else max(self._given, 1))

    def next_batch(self, iterator: LoaderIterator, plain: AnyFunction) -> Any:
        """`plain` is torch's own method."""
        began = time.perf_counter()
        self._waits, self._source.is_batch_untimed = self._source.waits, False
        if self._indices is None and not self.supply.is_needed():
            batch = plain(iterator)
        else:
            batch = self._next_from_the_queue(iterator, plain)
        now = time.perf_counter()
        if not self._source.is_batch_untimed:
            self._waits.add(now - began, began - (self._left_at or began))
        self._left_at = now
        self._given += 1
        self._source.batches_given += 1
        return batch

    def start_without_workers(self, iterator: LoaderIterator) -> None:
        """Does to the sampler what torch does as it starts a loader's workers."""
        private.set_indices_left(iterator, iter(self._sampler))
        self._take_over(iterator, private.next_data)
        self._read_ahead(self._source.reader.read_ahead)

    def _take_over(self, iterator: LoaderIterator, plain: AnyFunction) -> None:
        self._indices = private.indices_left(iterator)
        if isinstance(iterator, private.WorkersIterator):
            self._with_own = requested_batches(iterator)
            self._latest_index = vars(iterator).get(LATEST_INDEX)
            self._queue.extend([_SENT] * self._with_own)
            self._own = Pool(weakref.proxy(iterator), self._source.reader.read_ahead, plain)
        self._taken_from_sampler = self._given + len(self._queue)

    def _next_from_the_queue(self, iterator: LoaderIterator, plain: AnyFunction) -> Any:
        if self._indices is None:
            self._take_over(iterator, plain)
        self._read_ahead(self._source.reader.read_ahead + 1)
        if not self._queue:
            return self._end(iterator, plain)
        cache = self._choose()
        batch = _NOTHING
        if self._with_own and (cache or self.added):
            self._source.leave_untimed()
        if self.added:
            batch = self._from_added_workers(self.added)
        elif cache and not self._with_own:
            batch = self._from_the_cache(cache)
        if batch is _NOTHING:
            batch = self._as_the_script_reads(keeps_them_busy=not (cache or self.added))
        return batch

    def _end(self, iterator: LoaderIterator, plain: AnyFunction) -> Any:
        if self._late_error:
            error, self._late_error = self._late_error, None
            raise error
        if not self._has_ended and self._latest_index is not None and (cache := self.supply.those_on()[0]):
            try:
                cache.pass_ends(self._latest_index)
            except Exception as error:
                _turn_off(cache, error)
        self._has_ended, self._own = True, None
        self._give_back_the_workers()
        private.set_indices_left(iterator, iter(()))
        return plain(iterator)  # It ends the script's workers, and raises StopIteration.

    def _read_ahead(self, count: float) -> None:
        assert self._indices is not None
        watch = self.supply.workers and self.supply.workers.sampler_watch
        while len(self._queue) < count and not self._late_error:
            try:
                if watch and watch.is_watching:
                    index = watch.next_index(
                        self._sampler, self._indices, is_first=not self._taken_from_sampler
                    )
                else:
                    index = next(self._indices)
            except StopIteration:
                return
            except Exception as error:
                if len(self._queue) <= self._source.reader.read_ahead:
                    raise
                reraise_if_the_scripts(error)
                self._late_error = error
                return
            self._latest_index = copy.copy(index)  # A sampler may fill one list again and again.
            self._queue.append(self._latest_index)
            self._taken_from_sampler += 1

    # Choosing where a batch comes from

    def _choose(self) -> Cache | None:
        """Returns the cache if it is to serve. Otherwise there may be added workers."""
        cache, workers = those_on = self.supply.those_on()
        has_switched, self._those_on, index = those_on != self._those_on, those_on, self._latest_index
        failing = cache
        try:
            if (cache and cache.is_in_play) or (workers and workers.count):
                if has_switched:  # No one has looked at the dataset meanwhile.
                    self._source.leave_untimed()
                    self._source.may_be_copied()
                self._look_for_a_change()
            if cache and cache.prepare(index):
                self._give_back_the_workers()
                if workers:
                    workers.rest()
                return cache
            failing = None
            is_cache_coming = cache and cache.is_coming and self._source.board.is_auto
            self._see_to_the_workers(workers if self.added or not is_cache_coming else None, index)
        except Exception as error:
            _turn_off(failing or workers, error)
            self._give_back_the_workers()
        return None

    def _look_for_a_change(self) -> None:
        change, workers = self._source.change(), self.supply.workers
        if change and self.added and workers:
            workers.dataset_changed(change)
        elif change and self.supply.cache:
            self.supply.cache.dataset_changed(change)

    def _see_to_the_workers(self, workers: Workers | None, index: Any) -> None:
        if self.added and not (
            workers
            and not workers.is_over
            and workers.is_still_right(self.added)
            and self._version == self._source.version
        ):
            self._source.leave_untimed()
            self._give_back_the_workers()
        if workers and not (self.added or workers.is_over):
            self.added = workers.lend(index, self._seed + self._given + 1, pins=self._pins)
            self._version = self._source.version
            if self.added:
                self._safe_to_read_ahead = samplers.batches_safe_to_read_ahead(self._sampler)

    def _give_back_the_workers(self) -> None:
        if self.added and self.supply.workers:
            self.supply.workers.take_back(self.added, self._version)
        self.added, self._with_added = None, 0

    # Each of these takes the first indices out of the queue, unless it gives _NOTHING

    def _from_the_cache(self, cache: Cache) -> Any:
        try:
            fetched = cache.fetch(self._queue[0], pins=self._pins)
        except Exception as error:
            _turn_off(cache, error)
            return _NOTHING
        self._queue.popleft()
        self._waits = cache.waits
        return cache.finish(fetched, pins=self._pins)

    def _from_added_workers(self, pool: AddedPool) -> Any:
        ahead = min(self._with_own + pool.capacity, self._safe_to_read_ahead - self._given)
        if self._given < self.supply.usual_batches:
            ahead = min(ahead, self.supply.usual_batches - self._given)
        self._read_ahead(ahead)
        try:
            self._with_added += self._request(pool, self._with_own + self._with_added)
            if self._with_own:
                return _NOTHING
            batch = pool.take()
        except Exception as error:  # If it is the script's own, the script meets it as it reads the batch.
            _turn_off(self.supply.workers, error)
            self._give_back_the_workers()
            return _NOTHING
        self._queue.popleft()
        self._with_added -= 1
        self._waits = pool.waits
        return batch

    def _as_the_script_reads(self, *, keeps_them_busy: bool) -> Any:
        reader = self._source.reader
        if not reader.workers:
            batch = reader.batch(self._queue.popleft())
            return private.pinned(batch) if self._pins else batch
        if self._own is None:
            self._source.leave_untimed()
            self._own = worker_pool.like_the_scripts(reader, self._seed, pins=self._pins)
        if not self._with_own:
            self._with_own = self._request(self._own, 0)
        self._queue.popleft()
        self._with_own -= 1
        try:
            return self._own.take()
        finally:
            if keeps_them_busy:
                self._with_own += self._request(self._own, self._with_own)

    def _request(self, pool: Pool, first: int) -> int:
        """Gives a pool as many indices as it takes, from that place in the queue on. Returns how many."""
        indices = list(itertools.islice(self._queue, first, first + pool.capacity - pool.pending))
        for index in indices:
            pool.request(index)
        return len(indices)


def _turn_off(speedup: Cache | Workers | None, error: Exception) -> None:
    reraise_if_the_scripts(error)
    if speedup:
        speedup.turn_off(f"it raised {one_line(error)}")
