"""Whether a cache still holds what its dataset would give, which may rest on files or on anything else."""

from __future__ import annotations

import os
import random

from gputui.protocol.failures import reraise_if_the_scripts
from gputui.speedups.budgets import TimeBudget
from gputui.speedups.data import filling
from gputui.speedups.data.forks import Fork
from gputui.speedups.data.source import DataSource

_SHARE_OF_THE_TIME = 0.005
"""For the look at the files, and as much for the samples."""
_BATCHES_WORTH_A_LOOK = 32
"""After so many, the files and a few samples are looked at however little time has passed."""
_SAMPLES, _FEW_SAMPLES = 16, 4
_PATIENCE_S = 120


class Freshness:
    def __init__(self, source: DataSource, store: filling.Store, size: int, files: list[str]) -> None:
        """Make it before the store is filled."""
        self._source, self._store, self._size = source, store, size
        self._stamps = {path: _stamp(path) for path in files}
        self._for_files, self._for_samples = TimeBudget(_SHARE_OF_THE_TIME), TimeBudget(_SHARE_OF_THE_TIME)
        self._choices = random.Random(0)
        self._served = 0
        self.may_be_late = False
        """Whether a pass has begun with no look that would have shown what the latest one did."""
        self._has_skipped_files = self._has_skipped_samples = False

    def is_stale(self, served: int) -> bool:
        """Before a pass's first batch. `served` counts the batches that the cache has given."""
        is_worth_it, self._served = served - self._served >= _BATCHES_WORTH_A_LOOK, served
        self.may_be_late = self._has_skipped_files
        self._has_skipped_files = not (is_worth_it or self._for_files.is_due)
        if not self._has_skipped_files:
            with self._for_files.spending():
                if self._files_differ():
                    return True
        self.may_be_late, self._has_skipped_samples = self._has_skipped_samples, False
        if self._for_samples.is_due:
            with self._for_samples.spending():
                return self._samples_differ(_SAMPLES)
        if is_worth_it and not self._source.reader.workers:
            return self._samples_differ(_FEW_SAMPLES)
        self._has_skipped_samples = True
        return False

    def files_changed_in_the_pass(self, served: int) -> bool:
        return served - self._served >= _BATCHES_WORTH_A_LOOK and self._files_differ()

    def _files_differ(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())

    def _samples_differ(self, count: int) -> bool:
        """They are spread over the dataset, of which only a part may have changed."""
        source, reader = self._source, self._source.reader
        keys = [int((part + self._choices.random()) * self._size / count) for part in range(count)]
        indices = [keys] if reader.makes_batches else keys

        def differ() -> bool:
            reader.prepare_fork()
            return not all(filling.matches(reader, self._store, index) for index in indices)

        try:
            if not reader.workers:
                with source.reading_aside():
                    return differ()
            source.leave_untimed()  # What the script leaves to its workers must not open files in it.
            fork = Fork(differ)
            return not fork.has_ended(_PATIENCE_S) or fork.result()
        except Exception as error:  # The script will meet it, if it reads that sample.
            reraise_if_the_scripts(error)
            return True


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_size, status.st_ino
