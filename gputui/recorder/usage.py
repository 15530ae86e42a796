"""The CPU time and the RAM that the workload's processes use."""

import time
from contextlib import suppress

import psutil

from gputui import events
from gputui.protocol.series import HostSeries

_SHARE_OF_TIME = 0.02
"""Counting shared pages walks a process's page tables and holds up its page faults, so it is kept rare."""


class Usage:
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
        self._cpu_s, self._read_at = cpu_s, now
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
            self._count_again_at = started + (time.monotonic() - started) / _SHARE_OF_TIME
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
