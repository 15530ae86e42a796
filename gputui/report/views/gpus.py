"""The home screen's strip of GPUs."""

from gputui import events
from gputui.hardware import slowdowns
from gputui.protocol import resources
from gputui.protocol.series import GpuSeries
from gputui.report.text.lines import Line, fit, fit_parts, gap, join, meter, muted, pad, strong, text
from gputui.units import GB, UNKNOWN, card_name

CardReading = tuple[events.Gpu, events.GpuSample]


def gpu_strip(readings: list[CardReading], cells: int) -> list[Line]:
    """A line for each card, or two cards to a line where there are many."""
    across = 2 if len(readings) > 2 else 1
    room = (cells - 3 * (across - 1)) // across
    rows = [pad(_card(info, sample, room), room) for info, sample in readings]
    return [join(rows[start : start + across], 3) for start in range(0, len(rows), across)]


def _card(info: events.Gpu, sample: events.GpuSample, cells: int) -> Line:
    name = muted(f"{info.index} ") + fit(strong(card_name(info.name)), 20 if cells > 60 else 10)
    if sample.lost:
        return fit_parts([name, strong("lost", "bad")], cells)
    bar_cells = max(min((cells - 62) // 2, 20), 0)
    busy_pct, used_bytes = sample.get(GpuSeries.BUSY_PCT), sample.get(GpuSeries.USED_BYTES)
    reasons = slowdowns.reasons(sample.get(GpuSeries.CLOCK_EVENTS))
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


def _meter(label: str, share: float, cells: int, ink: str) -> Line:
    return muted(f"{label} ") + meter(share, cells, ink) + gap(1) if cells else []
