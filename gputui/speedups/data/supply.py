"""Where one loader's batches can come from, and the choice among those ways."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

from gputui.protocol.speedups import SpeedUp
from gputui.speedups.data.cache import Cache
from gputui.speedups.data.source import DataSource
from gputui.speedups.data.workers import Workers


class Supply:
    """All that outlasts a pass. Loaders that read the same dataset in the same way share one."""

    def __init__(self, source: DataSource, kept: deque[Supply]) -> None:
        """`kept` holds a few with a cache, which so outlive their loaders."""
        self.source, self._board, self._kept = source, source.board, kept
        self.cache = Cache(source) if SpeedUp.CACHE_DATA in self._board.wanted else None
        self.workers: Workers | None = None
        self.usual_batches = math.inf
        """How many the script took from the last pass, if it did not read that to its end."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of its loader starts afresh.

    @property
    def may_act(self) -> bool:
        """Now or later."""
        return any(speedup and not speedup.is_over for speedup in (self.cache, self.workers))

    def those_on(self) -> tuple[Cache | None, Workers | None]:
        """It frees what one that was turned off still holds."""
        cache, workers, board = self.cache, self.workers, self._board
        if cache and (cache.is_over or not board.is_on(SpeedUp.CACHE_DATA)):
            if not (cache.is_over or SpeedUp.CACHE_DATA in board.wanted):
                cache.close()
            cache = None
        if workers and (workers.is_over or not board.is_on(SpeedUp.WORKERS)):
            if not (workers.is_over or SpeedUp.WORKERS in board.wanted):
                workers.close()
            workers = None
        return cache, workers

    def is_needed(self) -> bool:
        cache, workers = self.those_on()
        return bool((cache and cache.is_wanted) or (workers and workers.are_wanted))

    def is_ready(self) -> bool:
        """Whether a pass can do without the script's own workers from its first batch on."""
        cache, workers = self.those_on()
        return bool((cache and cache.is_serving) or (workers and workers.has_a_pool()))

    def pass_begins(self) -> None:
        # A script may begin a pass in every step, as with next(iter(loader)). A quick look must do then.
        if self.source.reader.workers or self.usual_batches > 1:
            self.source.pass_begins()
        if self.cache:  # Even one that is paused.
            self.cache.is_unchecked = True
        if cache := self.those_on()[0]:
            cache.pass_begins()

    def pass_ended(self, batches: float) -> None:
        """`batches` is infinite if it was read to its end."""
        self.usual_batches = batches
        if self.cache and self.cache.is_in_play and self not in self._kept:
            self._kept.append(self)
        elif self.cache and self.cache.is_over and self in self._kept:  # It may now hold a model.
            self._kept.remove(self)
