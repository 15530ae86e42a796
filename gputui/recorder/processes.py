"""Lists, classifies and signals the processes of the recorder's job."""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
from psutil import Process

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash", "csh", "tcsh", "fish"}
_forked_workers: list[tuple[Process, Process]] = []
"""Workers that are not the recorder's children, each with its keeper."""


class Workload:
    """The process that the recorder started, and all that came from it."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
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
            if pid == self.pid and self.exit_code is None:
                self.exit_code = os.waitstatus_to_exitcode(status)


def track_forked_worker(pid: int, keeper_pid: int) -> None:
    """Counts a worker among the descendants, with all that its keeper holds."""
    with suppress(psutil.Error):  # It has ended already.
        _forked_workers.append((Process(pid), Process(keeper_pid)))


def descendants() -> list[Process]:
    found = Process().children(recursive=True)
    for worker, keeper in _forked_workers:
        held = []
        with suppress(psutil.Error):
            held = keeper.children(recursive=True)
        found += held or alive([worker])  # The keeper may have been killed.
    return found


def alive(processes: Iterable[Process]) -> list[Process]:
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def send(processes: Iterable[Process], *numbers: int) -> None:
    """Sends each signal to all of them. psutil checks the start time, so a reused id is never signalled."""
    processes = list(processes)
    for number in numbers:
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)


def ancestors(process: Process) -> list[Process]:
    """Its parent and so on, up to the recorder, which is left out."""
    found: list[Process] = []
    with suppress(psutil.Error):
        for parent in process.parents():
            if parent.pid == os.getpid():
                return found
            found.append(parent)
    return []


def outermost(found: list[Process]) -> list[Process]:
    return [process for process in found if not set(ancestors(process)) & set(found)]


def name_of(process: Process) -> str:
    try:
        return process.name()
    except psutil.Error:
        return ""


def cmdline_of(process: Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def _program_of(process: Process) -> str:
    """The name of the file that runs. For a script that is its interpreter's."""
    try:
        return os.path.basename(process.exe())
    except psutil.Error:
        return ""


def is_shell(process: Process) -> bool:
    return _program_of(process) in _SHELLS


def is_python(process: Process) -> bool:
    return _program_of(process).lower().startswith(("python", "pypy"))


def is_data_worker(process: Process) -> bool:
    return name_of(process) == "pt_data_worker"


def is_torchs_worker(process: Process) -> bool:
    """Whether it loads data or compiles for another process, and so has no purpose without that one."""
    return is_data_worker(process) or any("_inductor/compile_worker" in word for word in cmdline_of(process))


def group_of(process: Process) -> int | None:
    try:
        return os.getpgid(process.pid)
    except OSError:
        return None


def is_detached(process: Process) -> bool:
    """Whether it was started so as to outlive its parent: in a session of its own, or under nohup."""
    try:
        return os.getsid(process.pid) != os.getsid(0) or ignores(process, signal.SIGHUP)
    except OSError:
        return False


def torchrun_of(process: Process) -> Process | None:
    """The torchrun that started this rank, if one did."""
    with suppress(psutil.Error):
        if "TORCHELASTIC_RUN_ID" in process.environ():
            return next(
                (parent for parent in ancestors(process) if "TORCHELASTIC_RUN_ID" not in parent.environ()),
                None,
            )
    return None


def catches(process: Process, number: int) -> bool:
    """Whether it has a handler for the signal. False where the system does not say."""
    return _is_in_mask(process, "SigCgt", number)


def ignores(process: Process, number: int) -> bool:
    return _is_in_mask(process, "SigIgn", number)


def _is_in_mask(process: Process, mask: Literal["SigCgt", "SigIgn"], number: int) -> bool:
    bits = status_field(process.pid, mask)
    return bool(bits and int(bits[0], 16) & (1 << (number - 1)))


def status_field(pid: int, name: str) -> list[str]:
    """The words of a line in Linux's description of a process, or none."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith(f"{name}:"):
                return line.split()[1:]
    return []
