"""The home screen's view of the machine: a line for each GPU, and the processes on them."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gputui import events
from gputui.config.secrets import masked
from gputui.hardware import specs
from gputui.protocol import resources
from gputui.protocol.series import GpuSeries
from gputui.report.text.lines import Line, fit, fit_parts, gap, join, meter, muted, pad, strong, table, text
from gputui.units import GB, UNKNOWN, card_name, quantity

if TYPE_CHECKING:
    from gputui.hardware.jobs import GpuJob  # Its import of psutil would delay the first frame.

CardReading = tuple[events.Gpu, events.GpuSample]
_JOB_COLUMNS = ("GPU", "PID", "user", "VRAM", "age", "command")
_LONGEST_USER = 12


def gpu_strip(readings: list[CardReading], cells: int) -> list[Line]:
    """A line for each card, or two cards to a line where there are many."""
    across = 2 if len(readings) > 2 else 1
    spare = (cells - 3 * (across - 1)) // across
    rows = [pad(_card(info, sample, spare), spare) for info, sample in readings]
    return [join(rows[start : start + across], 3) for start in range(0, len(rows), across)]


def _card(info: events.Gpu, sample: events.GpuSample, cells: int) -> Line:
    name = muted(f"{info.index} ") + fit(strong(card_name(info.name)), 20 if cells > 60 else 10)
    if sample.lost:
        return fit_parts([name, strong("lost", "bad")], cells)
    bar_cells = max(min((cells - 62) // 2, 20), 0)
    busy_pct, used_bytes = sample.get(GpuSeries.BUSY_PCT), sample.get(GpuSeries.USED_BYTES)
    reasons = specs.slowdown_reasons(sample.get(GpuSeries.CLOCK_EVENTS))
    parts = [name, *(strong(f"! {reason}", "bad") for reason in reasons)]
    busy = UNKNOWN if busy_pct is None else f"{busy_pct:.0f}%"
    parts.append(_meter("busy", (busy_pct or 0) / 100, bar_cells, "s1") + text(f"{busy:>4}"))
    if info.memory_bytes and used_bytes is not None:
        used = text(f"{used_bytes / GB:4.1f}") + muted(f"/{info.memory_bytes / GB:.0f} GB")
        parts.append(_meter("VRAM", used_bytes / info.memory_bytes, bar_cells, "s4") + used)
    else:
        parts.append(
            muted(f"shared {resources.ram_bytes() / GB:.0f} GB" if not info.memory_bytes else UNKNOWN)
        )
    for series in (GpuSeries.TEMPERATURE_C, GpuSeries.POWER_W):
        if (value := sample.get(series)) is not None:
            parts.append(text(f"{value:.0f} {series.unit}"))
    return fit_parts(parts, cells)


def _meter(label: str, share: float, cells: int, style: str) -> Line:
    return muted(f"{label} ") + meter(share, cells, style) + gap(1) if cells else []


def job_rows(jobs: "Sequence[GpuJob]", run_names: Sequence[str | None], cells: int) -> list[Line]:
    """The heading, and a row for each job. `run_names` names the live run of each that has one."""
    rows = [_job_row(job, name) for job, name in zip(jobs, run_names, strict=True)]
    return table([[*map(muted, _JOB_COLUMNS)], *rows], cells, "rrlrr", wrap_last=False)


def why_not_watchable(job: "GpuJob") -> str:
    which = f"Process {job.nvml_pid}" if job.nvml_pid else "This process"
    return f"{which} cannot be seen from here. It is the host's, another container's, or hidden from you."


def _job_row(job: "GpuJob", run_name: str | None) -> list[Line]:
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
