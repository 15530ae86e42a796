"""The home screen's strip of GPUs."""

from gputui import events
from gputui.analysis import clock_events
from gputui.config import machine
from gputui.report.lines import Line, fit, fit_parts, gap, join, meter, muted, pad, strong, text
from gputui.units import GB, UNKNOWN, card_name

Reading = tuple[events.Gpu, events.GpuSample]


def gpu_strip(readings: list[Reading], cells: int) -> list[Line]:
    """A line for each card, or two cards to a line where there are many."""
    across = 2 if len(readings) > 2 else 1
    room = (cells - 3 * (across - 1)) // across
    rows = [pad(_card(info, sample, room), room) for info, sample in readings]
    return [join(rows[start : start + across], 3) for start in range(0, len(rows), across)]


def _card(info: events.Gpu, sample: events.GpuSample, cells: int) -> Line:
    name = muted(f"{info.index} ") + fit(strong(card_name(info.name)), 20 if cells > 60 else 10)
    if sample.lost:
        return fit_parts([name, strong("lost", "bad")], cells)
    bar = max(min((cells - 62) // 2, 20), 0)
    busy = UNKNOWN if sample.busy_pct is None else f"{sample.busy_pct:.0f}%"
    parts = [name, *(strong(f"! {reason}", "bad") for reason in clock_events.reasons(sample.clock_events))]
    parts.append(
        muted("busy ") * (bar > 0) + _meter((sample.busy_pct or 0) / 100, bar, "s1") + text(f"{busy:>4}")
    )
    if info.memory_bytes and sample.used_bytes is not None:
        used = text(f"{sample.used_bytes / GB:4.1f}") + muted(f"/{info.memory_bytes / GB:.0f} GB")
        parts.append(
            muted("VRAM ") * (bar > 0) + _meter(sample.used_bytes / info.memory_bytes, bar, "s4") + used
        )
    else:
        parts.append(muted(f"shared {machine.ram_bytes() / GB:.0f} GB" if not info.memory_bytes else UNKNOWN))
    if sample.temperature_c is not None:
        parts.append(text(f"{sample.temperature_c:.0f} °C"))
    if sample.power_w is not None:
        parts.append(text(f"{sample.power_w:.0f} W"))
    return fit_parts(parts, cells)


def _meter(share: float, cells: int, ink: str) -> Line:
    return meter(share, cells, ink) + gap(1) if cells else []
