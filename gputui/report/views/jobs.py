"""The home screen's list of the processes on the GPUs."""

import time
from collections.abc import Sequence

from gputui.config.secrets import masked
from gputui.hardware.jobs import GpuJob
from gputui.report.text.lines import Line, fit, muted, table, text
from gputui.units import GB, UNKNOWN, quantity

_HEADS = ("GPU", "PID", "user", "VRAM", "age", "command")
_LONGEST_USER = 12


def job_rows(jobs: Sequence[GpuJob], run_names: Sequence[str | None], cells: int) -> list[Line]:
    """The heading, and a row for each job. `run_names` names the live run of each that has one."""
    rows = [_row(job, name) for job, name in zip(jobs, run_names, strict=True)]
    return table([[*map(muted, _HEADS)], *rows], cells, "rrlrr", wrap_last=False)


def why_not_watchable(job: GpuJob) -> str:
    which = f"Process {job.nvml_pid}" if job.nvml_pid else "This process"
    return f"{which} cannot be seen from here. It is the host's, another container's, or hidden from you."


def _row(job: GpuJob, run_name: str | None) -> list[Line]:
    gpu = text("?" if job.gpu is None else str(job.gpu))
    used = text(quantity(None if job.used_bytes is None else job.used_bytes / GB, "GB"))
    if (owner := job.owner) is None:
        pid, unknown = muted(str(job.nvml_pid or UNKNOWN)), muted(UNKNOWN)
        return [gpu, pid, unknown, used, unknown, muted("not visible here, as in another container")]
    program, *arguments = masked(owner.command)
    # The folders of a program only push its script out of view. One that renamed itself has spaces.
    command = " ".join([program if " " in program else program.rpartition("/")[2], *arguments])
    return [
        gpu,
        text(str(owner.pid)),
        fit(text(owner.user or UNKNOWN), _LONGEST_USER),
        used,
        muted(_age(time.time() - owner.started)),
        text(f"● {run_name}", "accent") + muted("  in gputui") if run_name else text(command[:1000]),
    ]


def _age(seconds: float) -> str:
    minutes, hours = int(max(seconds, 0) // 60), int(max(seconds, 0) // 3600)
    if hours >= 24:
        return f"{hours // 24}d {hours % 24}h"
    if hours:
        return f"{hours}h {minutes % 60}m"
    return f"{minutes}m" if minutes else f"{max(seconds, 0):.0f}s"
