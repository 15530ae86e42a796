"""What is known of the dataset behind a loader. Both speed-ups for data go by it."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gputui.speedups.data.dataset_watch import Change, DatasetWatch, VolatileMembers
from gputui.speedups.data.forks import Fork, ForkError
from gputui.speedups.data.reader import Reader
from gputui.speedups.data.survey import Survey, survey
from gputui.speedups.data.waits import Waits
from gputui.speedups.switchboard import Switchboard

_PATIENCE_S = 120


class DataSource:
    """A script sees a change to its dataset when whoever reads for it does, and so it must stay.

    With no workers that is at once. Its own workers have copies, and see it in the next pass or, if they
    stay between passes, never.
    """

    def __init__(self, board: Switchboard, reader: Reader) -> None:
        self.board, self.reader = board, reader
        self.is_batch_untimed = False
        self.latest_change: Change | None = None
        self.waits = Waits(reader.workers)
        """For the batches that are read as the script reads them."""
        self.batches_given = 0
        self.version = 0
        """Counts the changes that the script's own reading would have seen."""
        self.failure: str | None = None
        """Why the dataset cannot be read in another process."""
        self.is_ahead_of_its_workers = False
        self._volatile = VolatileMembers()
        self._watch: DatasetWatch | None = None
        self._surveying: Fork[Survey] | None = None
        self._survey: Survey | None = None
        self._survey_due_at = 0.0

    def leave_untimed(self) -> None:
        """For a batch with work that is done once."""
        self.is_batch_untimed = True
        self.board.leave_step_untimed()

    def pass_begins(self) -> None:
        if self._watch is None:
            if self.reader.workers:
                self._watch_anew()
        elif not self.reader.workers_stay and (self.is_ahead_of_its_workers or self._watch.any_change()):
            self._changed(None)

    def change(self) -> Change | None:
        """Call it before each batch for as long as anything rests on a copy of the dataset."""
        change = self._watch.change() if self._watch and not self.reader.workers else None
        if change:
            self._changed(change)
        return change

    @contextmanager
    def reading_aside(self) -> Iterator[None]:
        """What gputui's own reading leaves in the dataset, as in a cache of that, is no change."""
        self.change()
        yield
        if self._watch and self._watch.change():
            self._watch_anew()

    def may_be_copied(self) -> bool:
        """Whether a fork that is made now would read what the script reads. It may find a new version."""
        if self._watch is None:
            self._watch_anew()
        elif not self.is_ahead_of_its_workers and (change := self._watch.any_change()):
            if self.reader.workers:
                self.is_ahead_of_its_workers = True
            else:
                self._changed(change)
        return not self.is_ahead_of_its_workers

    def survey(self, index: Any, *, patience_s: float) -> Survey | None:
        """That of this version. None until it has been made, or if there is a `failure`."""
        if self._survey or self.failure:
            return self._survey
        if self._surveying is None and self.may_be_copied():
            self._surveying = Fork(functools.partial(survey, self.reader, copy.copy(index)))
            self._survey_due_at = time.monotonic() + _PATIENCE_S
        if self._surveying is None:
            return None
        self.leave_untimed()
        if self._surveying.has_ended(min(patience_s, _PATIENCE_S)):
            try:
                self._survey = self._surveying.result()
            except ForkError as error:
                self.failure = str(error)
            self._surveying = None
        elif time.monotonic() >= self._survey_due_at:
            self._surveying, self.failure = None, "reading its dataset in another process did not end"
        return self._survey

    def _changed(self, change: Change | None) -> None:
        self.latest_change = change
        self.version += 1
        self._survey = self._surveying = None
        self.is_ahead_of_its_workers = False
        self._watch_anew()

    def _watch_anew(self) -> None:
        self._watch = DatasetWatch(self.reader.roots, self._volatile)
