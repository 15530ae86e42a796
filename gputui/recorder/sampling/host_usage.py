"""Lists a job's processes cheaply, and measures the CPU time and the RAM that they use."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from gputui import events
from gputui.protocol.series import HostSeries
from gputui.recorder.processes import descendants

_RESCAN_S = 2.0
"""A scan can miss a process whose parent exits just then, so none is trusted for longer than this."""
_MAX_CPU_SHARE = 0.02
"""Counting shared pages walks a process's page tables and holds up its page faults, so it is kept rare."""


class ProcessLister:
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


class HostUsage:
    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._cpu_s: dict[psutil.Process, float] = {}
        self._read_at = 0.0
        self._shared_ram_bytes: int | None = None
        self._count_again_at = 0.0

    @property
    def pids(self) -> set[int]:
        return {process.pid for process in self._cpu_s}

    def read(self, processes: list[psutil.Process]) -> events.HostSample | None:
        now = time.monotonic()
        cpu_s, resident_bytes, heap_bytes = {}, [], 0
        for process in processes:
            with suppress(psutil.Error):
                times, memory = process.cpu_times(), process.memory_info()
                resident_bytes.append(memory.rss)
                heap_bytes += getattr(memory, "data", memory.rss)
                cpu_s[process] = times.user + times.system
        used_s = [total - self._cpu_s[process] for process, total in cpu_s.items() if process in self._cpu_s]
        cpu_pct = min(100.0, 100 * sum(used_s) / (now - self._read_at) / self._cores) if used_s else None
        self._cpu_s = cpu_s
        self._read_at = now
        if not any(resident_bytes):
            return None
        readings = {
            HostSeries.CPU_PCT: None if cpu_pct is None else round(cpu_pct, 1),
            HostSeries.RAM_BYTES: self._ram_bytes(list(cpu_s), resident_bytes),
            HostSeries.HEAP_BYTES: heap_bytes,
        }
        return events.HostSample.of(round(time.time(), 4), readings)

    def _ram_bytes(self, processes: list[psutil.Process], resident_bytes: list[int]) -> int:
        """The RAM of all of them. Forked workers share most of their pages, which must count once."""
        if len(processes) == 1:
            return resident_bytes[0]
        started = time.monotonic()
        if started >= self._count_again_at:
            self._shared_ram_bytes = _proportional_bytes(processes)
            self._count_again_at = started + (time.monotonic() - started) / _MAX_CPU_SHARE
        if self._shared_ram_bytes is None:
            return sum(resident_bytes)
        return min(max(self._shared_ram_bytes, *resident_bytes), sum(resident_bytes))


def _proportional_bytes(processes: list[psutil.Process]) -> int | None:
    """Their RAM, with each page divided among those that share it. None where the system does not say."""
    total = 0
    for process in processes:
        try:
            total += process.memory_full_info().pss
        except psutil.NoSuchProcess:
            continue
        except psutil.AccessDenied:
            if psutil.LINUX:
                continue  # It is another user's. Counted in full, each fork would add its parent's RAM again.
            return None
        except (psutil.Error, AttributeError):
            return None
    return total
