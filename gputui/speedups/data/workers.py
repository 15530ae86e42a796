"""workers: a loader gets as many workers as its waiting calls for. They stay between epochs, and pin."""

from __future__ import annotations

import math
import multiprocessing
import sys
from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import IterableDataset

from gputui.protocol import resources
from gputui.protocol.notices import Topic
from gputui.protocol.speedups import SpeedUp
from gputui.speedups.data import batches, fingerprints, state
from gputui.speedups.data.dataset_watch import Change
from gputui.speedups.data.reader import Reader, asks_for_its_worker, local_ranks, spare_cores
from gputui.speedups.data.samplers import SamplerWatch
from gputui.speedups.data.source import DataSource
from gputui.speedups.data.survey import Survey
from gputui.speedups.data.waits import Waits
from gputui.speedups.data.worker_pool import USUAL_PREFETCH, AddedPool

_MOST_BUSY_WORKERS, _MOST_WORKERS = 16, 64
_RAM_OF_A_WORKER_BYTES = 250_000_000
_SHARE_OF_THE_ROOM = 0.7
_WAITING_WORTH_WORKERS = 0.05
"""As a share of the loop's time."""
_COST_OF_A_HANDOVER_S = 0.001
"""A batch that is read in less than this takes as long to come from a worker."""
_GROWTH_WORTH_A_RESTART = 1.25
_WAITS_FOR_A_RESTART, _LEAST_WAIT_FOR_A_RESTART_S = 2, 1
"""The loop must first have waited so many times as long as the workers took to start, and so long."""
_BATCHES_BETWEEN_CHANGES = 50
"""Starting workers takes a while. It does not pay if the dataset changes more often than this."""
_SLOWER_BY = 1.5
NO_ROOM = "/dev/shm or the job's RAM has no room for a worker's batches"
_CHANGED_WHILE_READ = (
    "the script changes its dataset while it reads it, and workers go on with their old copies"
)
TRAINED_ON_OLD_BATCHES = (
    f"Leave workers out: {_CHANGED_WHILE_READ}. It has trained on some batches from those."
)


def why_not(reader: Reader, *, is_auto: bool) -> str | None:
    dataset = reader.dataset
    if isinstance(dataset, IterableDataset) and not asks_for_its_worker(dataset):
        return "its IterableDataset does not share itself out, so each worker would repeat all of it"
    if isinstance(dataset, IterableDataset) and is_auto:
        return "the order of an IterableDataset depends on the number of its workers"
    if any(isinstance(part, torch.Tensor) and not part.is_cpu for part in fingerprints.parts([dataset])):
        return "its dataset lies on the GPU"
    if reason := state.why_not_copied(reader.roots):
        return reason
    if not reader.workers and (method := _start_method()) != "fork":
        return f"its workers would start by {method}, and so run the script's top level again"
    if multiprocessing.current_process().daemon:
        return "it trains in a daemon process, which can have no workers"
    return None if room_for_workers(reader, 0) else NO_ROOM


def _start_method() -> str:
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def one_for_each_core() -> int:
    return min(spare_cores(), _MOST_BUSY_WORKERS)


def room_for_workers(reader: Reader, batch_bytes: int) -> int:
    """In this rank's share of the job's RAM and shared memory."""
    share, prefetch = _SHARE_OF_THE_ROOM / local_ranks(), reader.prefetch_factor or USUAL_PREFETCH
    by_ram = share * resources.spare_ram_bytes() / (_RAM_OF_A_WORKER_BYTES + prefetch * batch_bytes)
    # The script holds a batch, and the one before.
    by_shared_memory = (share * resources.spare_shared_memory_bytes() / max(batch_bytes, 1) - 2) / prefetch
    return max(int(min(_MOST_WORKERS, by_ram, by_shared_memory)), 0)


def _size_of(dataset: object) -> int:
    return len(dataset) if isinstance(dataset, Sized) else sys.maxsize


def workers_needed(waits: Waits, workers: int, most: int) -> int:
    """Twice as many as would just keep up, since batches vary. `waits` are those with so many `workers`."""
    if waits.share < _WAITING_WORTH_WORKERS or waits.cost_s(workers) < _COST_OF_A_HANDOVER_S * max(
        workers, 1
    ):
        return workers
    return min(math.ceil(2 * waits.cost_s(workers) / max(waits.busy_s, 1e-6)) + 1, most)


class Workers:
    """Lends a pool to each pass through one loader."""

    def __init__(self, source: DataSource) -> None:
        self._board, self._source = source.board, source
        self.sampler_watch = SamplerWatch() if source.board.is_auto else None
        self.is_over = False
        self.count = 0
        """0 until they are needed."""
        self._most = self._surveyed = 0
        self._has_begun = self._is_checked = False
        self._idle: tuple[AddedPool, int] | None = None
        """A pool that no pass uses, and the version of the dataset that it has."""
        self._changed_at = -_BATCHES_BETWEEN_CHANGES
        self._plain_cost_s = math.inf

    @property
    def are_wanted(self) -> bool:
        own = self._source.reader.workers
        is_waiting = workers_needed(self._source.waits, own, _MOST_WORKERS) > own
        return is_waiting or self.count > 0 or not self._board.is_auto

    def has_a_pool(self) -> bool:
        return self._idle is not None and self._idle[1] == self._source.version

    def lend(self, index: Any, seed: int, *, pins: bool) -> AddedPool | None:
        """None if the loader is better off without, or that is not yet known."""
        source, board = self._source, self._board
        if self._idle and self.has_a_pool():
            pool, self._idle = self._idle[0], None
            pool.forget_requests()
            return pool
        self._idle = None
        if not (self.count or self._decide(index)):
            return None
        version = source.version
        if not source.may_be_copied():
            return None
        source.leave_untimed()
        survey = source.survey(index, patience_s=math.inf)  # The script may have changed how it reads.
        if reason := source.failure or (survey and self._why_not_shared_out(survey)):
            self._refuse(reason)
        if self.is_over or not survey:
            return None
        pins = pins or (survey.can_be_pinned and torch.cuda.is_initialized())
        pool = AddedPool(source.reader, self.count, seed, pins=pins, survey=survey)
        if not self._is_checked and survey.digest and version == source.version == self._surveyed:
            pool.request(survey.batch_index)
            if batches.digest(pool.take()) != survey.digest:
                self.turn_off("a batch from a worker differs from the same batch when the script reads it")
                return None
            board.matched()
        self._is_checked = True
        if not survey.digest:
            board.inexact.add(SpeedUp.WORKERS)
        board.use(SpeedUp.WORKERS)
        return pool

    def take_back(self, pool: AddedPool, version: int) -> None:
        if not self.is_over and version == self._source.version and pool.count == self.count:
            self._idle = pool, version

    def is_still_right(self, pool: AddedPool) -> bool:
        """Whether the pool is large enough, and saves time."""
        if self._board.is_auto and pool.waits.wait_s > _SLOWER_BY * self._plain_cost_s:
            self.close()
            self._board.drop(
                SpeedUp.WORKERS, "a batch from its workers takes longer than it did without them"
            )
            return False
        needed = workers_needed(pool.waits, pool.count, self._most)
        would_pay = pool.waits.total_s >= max(
            _WAITS_FOR_A_RESTART * pool.start_s, _LEAST_WAIT_FOR_A_RESTART_S
        )
        if would_pay and needed >= _GROWTH_WORTH_A_RESTART * pool.count and self._source.may_be_copied():
            self.count = needed
        return pool.count == self.count

    def dataset_changed(self, change: Change) -> None:
        """In the middle of a pass that its workers read."""
        if not change.reaches_the_samples:
            return
        if change.may_be_late:
            self._board.job.notice(Topic.SPEEDUP_CHANGES_DATA, TRAINED_ON_OLD_BATCHES)
        if self._source.batches_given - self._changed_at < _BATCHES_BETWEEN_CHANGES:
            self._refuse(_CHANGED_WHILE_READ)
        self._changed_at = self._source.batches_given

    def turn_off(self, reason: str) -> None:
        self.close()
        self._board.turn_off(SpeedUp.WORKERS, reason)

    def close(self) -> None:
        self.is_over = True
        self.rest()

    def rest(self) -> None:
        self._idle = None

    def _refuse(self, reason: str) -> None:
        """For this loader alone."""
        self.close()
        self._board.fits(SpeedUp.WORKERS, reason)
        if self.count:
            self._board.take_back(SpeedUp.WORKERS, reason)
        elif not self._board.is_auto:
            self._board.notify(SpeedUp.WORKERS, f"was not applied: {reason}")

    def _decide(self, index: Any) -> bool:
        source, own, is_auto = self._source, self._source.reader.workers, self._board.is_auto
        if not self.are_wanted:
            return False
        if not self._has_begun and (reason := why_not(source.reader, is_auto=is_auto)):
            self._refuse(reason)
            return False
        self._has_begun = True
        survey = source.survey(index, patience_s=0 if is_auto else math.inf)
        if source.failure:
            self._refuse(source.failure)
        if survey is None or (self.sampler_watch and not self.sampler_watch.has_seen_enough()):
            return False
        self._surveyed = source.version
        by_cores = int(one_for_each_core() / max(survey.core_share, 1 / _MOST_WORKERS))
        by_batches = max(
            _size_of(source.reader.dataset) // survey.samples // USUAL_PREFETCH, one_for_each_core()
        )
        self._most = min(by_cores, by_batches, room_for_workers(source.reader, survey.batch_bytes))
        if reason := self._why_not(survey):
            self._refuse(reason)
            return False
        at_least = 0 if is_auto else max(min(_MOST_BUSY_WORKERS, self._most), own)
        self.count = max(workers_needed(source.waits, own, self._most), at_least)
        if source.waits.wait_s:
            self._plain_cost_s = source.waits.cost_s(own) / max(own, 1)
        return True

    def _why_not_shared_out(self, survey: Survey) -> str | None:
        """The script's own workers have their own state too, but it follows their number and their life."""
        return f"{state.KEEPS_STATE}, and each worker would count for itself" if survey.keeps_state else None

    def _why_not(self, survey: Survey) -> str | None:
        own = self._source.reader.workers
        if reason := self._why_not_shared_out(survey):
            return reason
        if room_for_workers(self._source.reader, survey.batch_bytes) < max(own, 1):
            return NO_ROOM
        if not self.sampler_watch:
            return None
        if self._most <= own:
            return "the script already has a worker for each spare core"
        if survey.fills_a_cache and not own:
            return "its dataset fills a cache, which workers would not share"
        return self.sampler_watch.why_not_ahead
