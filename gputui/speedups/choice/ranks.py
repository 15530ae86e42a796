"""Keeps the ranks of a job on the same speed-ups. Rank 0 times them, and any rank may turn one off.

They talk through torch's store. A collective would hang the job if one rank were ever out of step.
"""

from __future__ import annotations

import json
import os
import time

import torch

from gputui.protocol.speedups import in_order
from gputui.speedups.switchboard import Switchboard
from gputui.torch_private import speedups as private

_SHARE_OF_THE_TIME = 0.002
_SHORTEST_WAIT_S = 0.02


class RankAgreement:
    def __init__(self, board: Switchboard) -> None:
        self.leads = torch.distributed.get_rank() == 0
        self._board, self._store = board, private.default_store()
        self._key = f"gputui/speedups/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._read = 0
        self._due_at = 0.0
        self._told_paused: list[str] | None = None
        self._told_off: set[str] = set()

    @staticmethod
    def is_needed() -> bool:
        distributed = torch.distributed
        return (
            distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
        )

    def exchange(self) -> None:
        board = self._board
        paused = sorted(map(str, board.paused)) if self.leads else None
        off = {
            str(speedup): reason
            for speedup, reason in board.turned_off.items()
            if speedup not in self._told_off
        }
        if off or paused != self._told_paused:
            self._told_paused = paused
            self._told_off.update(off)
            self._store.set(f"{self._key}/{self._store.add(self._key, 1)}", json.dumps([paused, off]))
        if (began := time.perf_counter()) >= self._due_at:
            while self._store.check([key := f"{self._key}/{self._read + 1}"]):
                self._read += 1
                self._obey(*json.loads(self._store.get(key)))
            self._due_at = began + max((time.perf_counter() - began) / _SHARE_OF_THE_TIME, _SHORTEST_WAIT_S)

    def _obey(self, paused: list[str] | None, off: dict[str, str]) -> None:
        if paused is not None and not self.leads:
            self._board.paused = set(in_order(paused))
        self._told_off.update(off)
        for speedup in in_order(off):
            self._board.turn_off(speedup, f"on another rank, {off[speedup]}")
