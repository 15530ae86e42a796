"""Meets a script's DataLoaders as each begins a pass, and applies the speed-ups for data to them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from gputui.protocol.speedups import SpeedUp
from gputui.speedups.data import worker_renewal, workers
from gputui.speedups.switchboard import Switchboard
from gputui.torch_tools.patching import HookedCall, Patches
from gputui.torch_tools.process import in_data_worker


class Loaders:
    def __init__(self, board: Switchboard, patches: Patches, is_starting: Callable[[], bool]) -> None:
        """`is_starting` says whether a training is in its first few steps, or has yet to begin."""
        self._board, self._is_starting = board, is_starting
        self._met: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._sources: set[tuple[int, int]] = set()
        """Those of the loaders that were read as training began. A script may make new ones each epoch."""
        patches.listen(DataLoader, "__iter__", before=self._pass_begins, after=self._pass_began)

    def _pass_begins(self, call: HookedCall) -> None:
        loader, board = call.instance, self._board
        # An evaluation's loader is left alone, as a short trial may never have seen it.
        source = worker_renewal.source_of(loader)
        is_for_training = torch.is_grad_enabled() and (self._is_starting() or source in self._sources)
        if loader not in self._met and is_for_training and not in_data_worker():
            self._met.add(loader)
            self._sources.add(source)
            if board.fits(SpeedUp.WORKERS, workers.why_not(loader)) and board.is_on(SpeedUp.WORKERS):
                workers.apply(loader)
                board.use(SpeedUp.WORKERS)
        worker_renewal.before_a_pass(loader)

    def _pass_began(self, call: HookedCall) -> None:
        worker_renewal.after_a_pass_has_begun(call.instance, call.result, self._board.job.notice)
