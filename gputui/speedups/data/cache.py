"""cache_data: the samples of a dataset that draws nothing are read once, by forks, and kept in RAM."""

from __future__ import annotations

import copy
import functools
import math
import time
from typing import Any

import torch
from torch.utils.data import IterableDataset

from gputui.protocol import resources
from gputui.protocol.notices import Topic
from gputui.protocol.speedups import SpeedUp
from gputui.speedups.budgets import RecheckTimer
from gputui.speedups.data import filling, fingerprints, state, stores
from gputui.speedups.data.dataset_watch import Change
from gputui.speedups.data.forks import Fork, ForkError
from gputui.speedups.data.freshness import Freshness
from gputui.speedups.data.reader import Reader, asks_for_its_worker, local_ranks, spare_cores
from gputui.speedups.data.source import DataSource
from gputui.speedups.data.stores import ColumnStore, SampleStore
from gputui.speedups.data.survey import Survey
from gputui.speedups.data.waits import Waits

_SHARE_OF_THE_RAM = 0.5
_WAITING_WORTH_A_CACHE = 0.03
"""As a share of the loop's time."""
_QUICK_FILL_S = 10
"""A longer one begins only when the job has itself read half as many samples, and so is likely to go on."""
_PATIENCE_AT_THE_END_S = 0.3
_MOST_WRITERS = 32
_MOST_WASTED_FILLS = 5
_ROOM_FOR_LARGER_SAMPLES = 8
_SLOWER_BY = 1.5
_COPIED_BYTES_A_SECOND = 5e9
_COST_OF_NO_ACCOUNT_S = 0.0002
_LARGEST_SETTING = 16
"""A shared tensor of up to so many values is taken for a setting, such as the epoch."""
_TRAINED_ON_OLD_SAMPLES = "Leave cache_data out: its dataset changed unseen, and it trained on old samples."
_DISAGREES = "a batch from the cache differs from the same batch when it is read"


def why_not(reader: Reader) -> str | None:
    dataset = reader.dataset
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return "its dataset is a stream"
    if reader.workers and asks_for_its_worker(dataset):
        return "its samples may depend on the worker that reads them"
    for part in fingerprints.parts([dataset]):
        if isinstance(part, torch.Tensor) and not part.is_cpu:
            return "its dataset lies on the GPU"
        is_shared = isinstance(part, torch.Tensor) and part.numel() <= _LARGEST_SETTING and part.is_shared()
        if is_shared or type(part).__module__.startswith(("multiprocessing.", "ctypes")):
            return "its dataset shares values with other processes, which may change them"
    return state.why_not_copied(reader.roots)


class Cache:
    def __init__(self, source: DataSource) -> None:
        self._board, self._source = source.board, source
        self.is_asked_for = False
        """If so, it does not wait to see that the loop waits, and says why it does not act."""
        self.is_over = self.is_serving = False
        self.is_unchecked = False
        """Whether a pass has begun since its samples were read, or compared with the dataset."""
        self.waits = Waits(0)
        self._freshness: Freshness | None = None
        self._store: filling.Store | None = None
        self._filling: Fork[bool] | None = None
        self._checking: Fork[bool] | None = None
        self._timer = RecheckTimer()
        self._version = source.version
        self._is_quick = True
        self._is_uneven = False
        self._due_after = 0
        """The batches that the job must have had before a long fill."""
        self._batches_an_epoch = self._served = self._wasted_fills = 0
        self._has_begun = False
        self._quick_until = 0.0
        self._cost_s = 0.0
        """That of a batch from the cache, as far as it can be foreseen."""
        self._plain_cost_s = math.inf

    @property
    def is_wanted(self) -> bool:
        return self._has_begun or self.is_asked_for or self._source.waits.share >= _WAITING_WORTH_A_CACHE

    @property
    def is_in_play(self) -> bool:
        """Whether it rests on a copy of the dataset."""
        return self._store is not None

    @property
    def is_coming(self) -> bool:
        """Whether it will soon serve, for all that is known."""
        is_filled = self._store is not None and self._filling is None
        return self.is_wanted and self._is_quick and not (self.is_over or is_filled)

    def drop_if_stale(self) -> None:
        if self._version != self._source.version:
            self._version = self._source.version
            if self._has_begun and not self.is_over:
                self._start_again()

    def _start_again(self, *, may_be_late: bool = False) -> None:
        if may_be_late and self._served:
            self._board.job.notice(Topic.SPEEDUP_CHANGES_DATA, _TRAINED_ON_OLD_SAMPLES)
        self._wasted_fills += self._served < max(self._batches_an_epoch / 2, 1)
        self._drop()
        if self._wasted_fills >= _MOST_WASTED_FILLS:
            self._refuse("the script keeps changing its dataset")

    def dataset_changed(self, change: Change | None) -> None:
        """In the middle of a pass."""
        if self.is_serving and change and change.reaches_the_samples and change.may_be_late:
            self._board.job.notice(Topic.SPEEDUP_CHANGES_DATA, _TRAINED_ON_OLD_SAMPLES)
        self.drop_if_stale()

    def prepare(self, index: Any) -> bool:
        """Takes the next step towards a full cache. Says whether it should give the batch of `index`."""
        self.drop_if_stale()
        if self._store is None:
            if not self.is_over:
                self._begin(index)
        elif self._filling:
            self._see_to_the_filling(self._filling)
        self._serve_if_it_pays()
        if self.is_serving:
            self._recheck(index)
        return self.is_serving

    def fetch(self, index: Any, *, pins: bool) -> Any:
        """The batch, or the samples for `finish`. It runs none of the script's collation."""
        self._served += 1
        self._board.use(SpeedUp.CACHE_DATA)
        if isinstance(self._store, ColumnStore):
            return self._store.batch(index, pins=pins)
        assert self._store
        return self._store.samples(index)

    def finish(self, fetched: Any, *, pins: bool) -> Any:
        return self._store.collated(fetched, pins=pins) if isinstance(self._store, SampleStore) else fetched

    def turn_off(self, reason: str) -> None:
        self.close()
        self._board.turn_off(SpeedUp.CACHE_DATA, reason)

    def close(self) -> None:
        self._board.coming.discard(SpeedUp.CACHE_DATA)
        self.is_over = True
        self._drop()

    def _drop(self) -> None:
        self._store = self._filling = self._checking = self._freshness = None
        self.is_serving, self._served, self.waits = False, 0, Waits(0)

    def _refuse(self, reason: str) -> None:
        """For this loader alone."""
        self.close()
        board = self._board
        # Of one that fits nothing, the applier tells once the training is under way.
        if self.is_asked_for and SpeedUp.CACHE_DATA in board.applicable:
            board.notify(SpeedUp.CACHE_DATA, f"was left out of a loader: {reason}")
        board.fits(SpeedUp.CACHE_DATA, reason)

    # Filling

    def _begin(self, index: Any) -> None:
        source = self._source
        if not self.is_wanted or source.batches_given < self._due_after:
            return
        if not self._has_begun and (reason := why_not(source.reader)):
            self._refuse(reason)
            return
        self._has_begun = True
        is_the_start = self.is_asked_for and not source.batches_given
        survey = source.survey(index, patience_s=math.inf if is_the_start else 0)
        if reason := source.failure or (survey and survey.why_no_cache):
            self._refuse(reason)
        elif survey and source.may_be_copied() and self._version == source.version:
            self._fill(survey, index)
        elif source.is_ahead_of_its_workers:  # They read an older dataset than a fork would.
            self._is_quick, self._due_after = False, 2 * source.batches_given + 1

    def _fill(self, survey: Survey, index: Any) -> None:
        reader, size = self._source.reader, len(self._source.reader.dataset)
        layout = None if self._is_uneven else survey.layout
        row_bytes = sum(part.row_bytes for part in stores.leaves(layout)) if layout else survey.sample_bytes
        room_bytes = int(_SHARE_OF_THE_RAM * resources.spare_ram_bytes() / local_ranks())
        if size * row_bytes > room_bytes:
            self._refuse(stores.TOO_LARGE)
            return
        if not layout and survey.copy_s >= survey.read_s:
            self._refuse("its samples are read as quickly as they could be copied")
            return
        self._board.fits(SpeedUp.CACHE_DATA, None)
        self._board.coming.add(SpeedUp.CACHE_DATA)
        self._source.leave_untimed()
        self._cost_s = (
            survey.batch_bytes / _COPIED_BYTES_A_SECOND if layout else survey.copy_s + survey.collate_s
        )
        most_writers = min(int(spare_cores() / max(survey.core_share, 0.01)), _MOST_WRITERS)
        writers = filling.writers_for(size, most_writers)
        self._batches_an_epoch = size // survey.samples
        self._is_quick = survey.read_s * self._batches_an_epoch / writers <= _QUICK_FILL_S
        if not self._is_quick and self._source.batches_given < self._batches_an_epoch // 2:
            self._due_after = self._batches_an_epoch // 2
            return
        if layout:
            self._store = ColumnStore(reader, size, layout, survey.kinds)
        else:
            room_bytes = min(room_bytes, _ROOM_FOR_LARGER_SAMPLES * size * row_bytes + (writers << 24))
            self._store = SampleStore(reader, size, room_bytes, writers)
        self._freshness, self.is_unchecked = Freshness(self._source, self._store, size, survey.files), False
        self._quick_until = time.monotonic() + 2 * _QUICK_FILL_S
        fill = functools.partial(filling.fill, reader, self._store, size, writers, index)
        self._filling = Fork(functools.partial(fill, is_long=not self._is_quick))

    def _see_to_the_filling(self, fork: Fork[bool]) -> None:
        if self._is_quick:
            self._source.leave_untimed()
        if not fork.has_ended():
            self._is_quick = self._is_quick and time.monotonic() < self._quick_until
            return
        self._filling = None
        try:
            if fork.result():
                self._board.matched()
                self._source.may_be_copied()  # A thorough look, for a change while it was filled.
                self.drop_if_stale()
            else:
                self.turn_off(_DISAGREES)
        except ForkError as error:
            if str(error) == stores.UNEVEN:
                self._is_uneven = True
                self._drop()
            else:
                self._refuse(str(error))

    def pass_begins(self) -> None:
        """A fill may have ended since the last pass, and then the script's workers need not start."""
        self.drop_if_stale()
        if self._filling:
            self._see_to_the_filling(self._filling)
        self._serve_if_it_pays()

    def pass_ends(self, index: Any) -> None:
        """An evaluation may be over before its survey is. The cache should be full by the next one."""
        if self._freshness and self._freshness.files_changed_in_the_pass(self._served):
            self._start_again(may_be_late=True)
        elif self._has_begun and not (self.is_over or self.is_in_play):
            self._source.survey(index, patience_s=_PATIENCE_AT_THE_END_S)
            self.prepare(index)

    # Serving

    def _serve_if_it_pays(self) -> None:
        """Work would move from the script's workers into its loop, which may not pay."""
        if self.is_unchecked and self._freshness and not self._filling:
            self.is_unchecked = False
            if self._freshness.is_stale(self._served):
                self._start_again(may_be_late=self._freshness.may_be_late)
            self.drop_if_stale()
        if self.is_serving or self._filling or not self.is_in_play:
            return
        waits, workers = self._source.waits, self._source.reader.workers
        if waits.wait_s:
            self._plain_cost_s = waits.cost_s(workers) / max(workers, 1)
        self._board.coming.discard(SpeedUp.CACHE_DATA)
        self.is_serving = not workers or self._cost_s < max(waits.wait_s, _COST_OF_NO_ACCOUNT_S)

    def _recheck(self, index: Any) -> None:
        if self.waits.wait_s > _SLOWER_BY * self._plain_cost_s:
            self.turn_off("a batch from the cache takes longer than one that is read")
        elif self._checking:
            if self._checking.has_ended():
                checking, self._checking = self._checking, None
                self._judge(checking)
        elif self._timer.is_due and self._store:
            self._source.leave_untimed()
            with self._timer.spending():
                if self._source.may_be_copied():
                    compare = functools.partial(filling.matches_in_a_fork, self._source.reader, self._store)
                    self._checking = Fork(functools.partial(compare, copy.copy(index)))
            if self._version != self._source.version:
                self.dataset_changed(self._source.latest_change)

    def _judge(self, checking: Fork[bool]) -> None:
        if checking.result():
            self._board.matched()
            return
        self._board.job.notice(Topic.SPEEDUP_CHANGES_DATA, _TRAINED_ON_OLD_SAMPLES)
        self.turn_off(_DISAGREES)
