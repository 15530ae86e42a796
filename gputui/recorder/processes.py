"""The recorder's descendants: keeping hold of them, measuring them and ending them."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from gputui import events
from gputui.protocol.series import HostSeries

GRACE_S = 5.0
_KILL_PATIENCE_S = 30.0
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Makes this process the parent of any grandchild whose parent dies, so that a stop still finds it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


class Workload:
    """The process that the recorder started, and all that came from it."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.exit_code: int | None = None

    def reap(self) -> bool:
        """Collects the children that have ended, adopted ones too, and says whether any are left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._pid and self.exit_code is None:
                self.exit_code = os.waitstatus_to_exitcode(status)

    def end(self, meanwhile: Callable[[], object]) -> None:
        """Ends every descendant, with SIGTERM and then SIGKILL.

        Ranks have sessions of their own, so signalling a process group would miss them.
        """
        started = time.monotonic()
        asked: set[psutil.Process] = set()
        while self.reap() and (waited_s := time.monotonic() - started) < _KILL_PATIENCE_S:
            for process in descendants():
                # psutil checks the start time first, so a process id that was reused is never signalled.
                with suppress(psutil.Error):
                    if waited_s > GRACE_S:
                        process.kill()
                    elif process not in asked:
                        asked.add(process)
                        process.terminate()
                        process.send_signal(signal.SIGCONT)
            meanwhile()


class Usage:
    """The CPU time and the RAM of all descendants."""

    _RESCAN_S = 2.0

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._cpu_s: dict[psutil.Process, float] = {}
        self._scanned = self._read_at = -self._RESCAN_S

    @property
    def pids(self) -> set[int]:
        return {process.pid for process in self._cpu_s}

    def read(self) -> events.HostSample | None:
        now = time.monotonic()
        processes = list(self._cpu_s)
        if now - self._scanned >= self._RESCAN_S or not processes:
            processes, self._scanned = descendants(), now
        cpu_s, ram_bytes, heap_bytes = {}, 0, 0
        for process in processes:
            with suppress(psutil.Error):
                times, memory = process.cpu_times(), process.memory_info()
                ram_bytes += memory.rss
                heap_bytes += getattr(memory, "data", memory.rss)
                cpu_s[process] = times.user + times.system
        used_s = [total - self._cpu_s[process] for process, total in cpu_s.items() if process in self._cpu_s]
        cpu_pct = min(100.0, 100 * sum(used_s) / (now - self._read_at) / self._cores) if used_s else None
        self._cpu_s, self._read_at = cpu_s, now
        if not ram_bytes:
            return None
        readings = {
            HostSeries.CPU_PCT: None if cpu_pct is None else round(cpu_pct, 1),
            HostSeries.RAM_BYTES: ram_bytes,
            HostSeries.HEAP_BYTES: heap_bytes,
        }
        return events.HostSample.of(round(time.time(), 4), readings)
