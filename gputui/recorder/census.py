"""Listing the job's processes several times a second, on a machine that may have thousands of others."""

import os
import time
from collections.abc import Callable

import psutil

from gputui.recorder.processes import descendants

_RESCAN_S = 2.0
"""A scan can miss a process whose parent exits just then, so none is trusted for longer than this."""


class Census:
    """A scan reads every process on the machine. Between scans, only the new ones are read."""

    def __init__(self, scan: Callable[[], list[psutil.Process]] | None = None) -> None:
        """`scan` lists the job's processes. By default they are the recorder's descendants."""
        self._scan = scan or descendants
        self._processes: list[psutil.Process] = []
        self._all_pids: set[int] = set()
        self._scan_again_at = 0.0

    def take(self) -> list[psutil.Process]:
        now, all_pids = time.monotonic(), set(psutil.pids())
        if now >= self._scan_again_at or self._any_is_the_jobs(all_pids - self._all_pids):
            self._processes = self._scan()
            self._scan_again_at = now + _RESCAN_S
        else:
            self._processes = [process for process in self._processes if process.pid in all_pids]
        self._all_pids = all_pids
        return self._processes

    def _any_is_the_jobs(self, new_pids: set[int]) -> bool:
        parents = {os.getpid(), *(process.pid for process in self._processes)}
        return any(_parent_of(pid) in parents for pid in new_pids)


def _parent_of(pid: int) -> int | None:
    try:
        return psutil.Process(pid).ppid()
    except psutil.Error:
        return None
