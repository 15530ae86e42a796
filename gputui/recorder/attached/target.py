"""Identifies the process that `gputui attach` watches, its descendants and its fellow ranks."""

import os
from contextlib import suppress

import psutil

from gputui.config.run_config import AttachedProcess
from gputui.config.secrets import masked
from gputui.errors import UsageError
from gputui.hardware.jobs import process_info
from gputui.recorder.processes import alive, status_field


def describe(pid: int) -> AttachedProcess:
    """Raises UsageError if there is no such process."""
    try:
        process = psutil.Process(_process_of_thread(pid))
        owner = process_info(process)
        is_there = bool(alive([process]))
    except psutil.AccessDenied:
        raise UsageError(f"The system hides process {pid} from you. Attach as its user.") from None
    except (psutil.Error, OverflowError):
        is_there = False
    if not is_there:
        raise UsageError(
            f"There is no process {pid}. It may have ended. In a container, nvidia-smi shows the host's ids: "
            "the home screen of `gputui` lists the container's own."
        )
    if owner.pid == os.getpid():
        raise UsageError(f"Process {pid} is gputui itself.")
    cwd = None
    with suppress(psutil.Error):
        cwd = os.fsencode(process.cwd()).decode(errors="replace")
    return AttachedProcess(owner.pid, owner.started, owner.user, masked(owner.command), cwd)


def find(attached: AttachedProcess) -> psutil.Process | None:
    """The process, or None once it has ended, even if another has its id by now."""
    with suppress(psutil.Error):
        process = psutil.Process(attached.pid)
        if alive([process]) and attached.is_same(process.pid, process.create_time()):
            return process
    return None


def family_of(process: psutil.Process) -> list[psutil.Process]:
    """The process and its descendants. This recorder is left out, as it descends from a watched shell."""
    with suppress(psutil.Error):
        return [
            member for member in [process, *process.children(recursive=True)] if member.pid != os.getpid()
        ]
    return []


def fellow_ranks(process: psutil.Process) -> list[psutil.Process]:
    """The other ranks of its torchrun. Often only rank 0 logs."""
    with suppress(psutil.Error):
        if "TORCHELASTIC_RUN_ID" in process.environ() and (launcher := process.parent()):
            return [sibling for sibling in launcher.children() if sibling != process]
    return []


def host_name(process: psutil.Process) -> str | None:
    """The name that the process has for this machine. In a container it is the container's."""
    with suppress(OSError, psutil.Error):
        if not os.path.samefile(f"/proc/{process.pid}/ns/uts", "/proc/self/ns/uts"):
            return process.environ().get("HOSTNAME")
    return os.uname().nodename


def _process_of_thread(pid: int) -> int:
    """htop lists threads under ids of their own."""
    group = status_field(pid, "Tgid")
    return int(group[0]) if group else pid
