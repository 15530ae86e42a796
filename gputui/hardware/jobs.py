"""Lists the processes on the machine's GPUs, with their users and commands, also inside a container.

NVML gives ids as the host counts them. In a container such an id belongs to no process, or to an unrelated
one. So there an id is believed only if its process has the driver open, and the container's own jobs are
found by that sign.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from gputui.hardware.gpus import GpuProcess, GpuReader

_DRIVER = Path("/dev/nvidiactl")
_CUDA_FILE = "/dev/nvidia-uvm"
"""CUDA opens it, and a monitor that only reads NVML does not."""
_HOSTS_NAMESPACE = 0xEFFFFFFC
"""The inode of Linux's first namespace of process ids."""
_MAX_CPU_SHARE = 0.02
"""A search reads the descriptors of every process, so it takes no more than this share of a core."""


class ProcessInfo(NamedTuple):
    """A process that can be seen from here."""

    pid: int
    started: float
    user: str | None
    command: list[str]


class GpuJob(NamedTuple):
    gpu: int | None
    """NVML's index. None for a container's process on a machine with several cards."""
    used_bytes: int | None
    owner: ProcessInfo | None
    """None for a process of the host or of another container, and for one that the system hides."""
    nvml_pid: int | None


def process_info(process: psutil.Process) -> ProcessInfo:
    """Raises psutil.Error if the process is gone, or hidden."""
    with process.oneshot():
        user, command = None, []
        with suppress(psutil.AccessDenied):
            user = process.username()
        with suppress(psutil.AccessDenied):
            command = process.cmdline()
        # A name need not be UTF-8, and a process that renames itself pads its line with empty words.
        words = [os.fsencode(word).decode(errors="replace") for word in command or [process.name()]]
        while len(words) > 1 and not words[-1]:
            words.pop()
        return ProcessInfo(process.pid, process.create_time(), user, words)


class JobFinder:
    def __init__(self, cards: Sequence[GpuReader]) -> None:
        self._cards = cards
        self._checks_ids = _DRIVER.exists() and _is_in_a_container()
        self._local: list[psutil.Process] = []
        self._search_again_at = 0.0

    def jobs(self) -> list[GpuJob]:
        """By card, and on each the largest first. Like any call to NVML, it may block for good."""
        listed = [
            self._job(card.info.index, process) for card in self._cards for process in card.processes() or ()
        ]
        if self._checks_ids and any(job.owner is None for job in listed):
            listed = self._with_the_containers_own(listed)
        return sorted(listed, key=lambda job: (job.gpu is not None, job.gpu, -(job.used_bytes or 0)))

    def _job(self, gpu: int, listed: GpuProcess) -> GpuJob:
        owner = None
        if listed.pid and (not self._checks_ids or _uses_cuda(listed.pid)):
            with suppress(psutil.Error):
                owner = process_info(psutil.Process(listed.pid))
        return GpuJob(gpu, listed.used_bytes, owner, listed.pid)

    def _with_the_containers_own(self, listed: list[GpuJob]) -> list[GpuJob]:
        known = {job.owner.pid for job in listed if job.owner}
        owners = [owner for owner in self._local_owners() if owner.pid not in known]
        foreign = [job for job in listed if job.owner is None]
        if len(owners) == len(foreign) == 1:
            return [job if job.owner else job._replace(owner=owners[0]) for job in listed]
        gpus = {job.gpu for job in foreign}
        gpu = gpus.pop() if len(gpus) == 1 else None
        return listed + [GpuJob(gpu, None, owner, None) for owner in owners]

    def _local_owners(self) -> list[ProcessInfo]:
        if (began := time.monotonic()) >= self._search_again_at:
            self._local = _users_of_cuda()
            self._search_again_at = began + (time.monotonic() - began) / _MAX_CPU_SHARE
        owners = []
        for process in self._local:
            with suppress(psutil.Error):
                if process.is_running():
                    owners.append(process_info(process))
        return owners


def _is_in_a_container() -> bool:
    try:
        return os.stat("/proc/self/ns/pid").st_ino != _HOSTS_NAMESPACE
    except OSError:
        return True


def _users_of_cuda() -> list[psutil.Process]:
    """Without their forks, such as a DataLoader's workers, which only inherit the open file."""
    pids = set(filter(_uses_cuda, psutil.pids()))
    found = []
    for pid in sorted(pids):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            is_fork = process.ppid() in pids and psutil.Process(process.ppid()).cmdline() == process.cmdline()
            if not is_fork:
                found.append(process)
    return found


def _uses_cuda(pid: int) -> bool:
    """False too where that cannot be seen, as for another user's process."""
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in links:
            with suppress(OSError):
                if os.readlink(link.path) == _CUDA_FILE:
                    return True
    return False
