"""The panels by time: memory and utilization, of the GPU or else of the host."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from gputui.analysis.metrics.memory import split_at
from gputui.analysis.metrics.table import Metrics
from gputui.data.parts import Card
from gputui.data.run import RunData
from gputui.data.series import Series
from gputui.hardware import specs
from gputui.protocol.notices import Topic
from gputui.protocol.series import GpuSeries, HostSeries, StepSeries
from gputui.report.charts.canvas import Curve
from gputui.report.charts.chart import Chart
from gputui.report.panels.panel import Panel, View
from gputui.report.text.lines import Line, muted, strong, text
from gputui.report.views import status
from gputui.report.views.memory import swatches
from gputui.units import GB, UNKNOWN, number, plural

_ALLOCATOR_CURVES = (
    (StepSeries.PEAK_MEM_GB, "peak allocated", "s4"),
    (StepSeries.RESERVED_GB, "reserved", "s2"),
)
_SHORT_PARTS = {
    "weights": "wts",
    "gradients": "grad",
    "optimizer": "opt",
    "activations": "act",
    "cached": "cache",
}
_ACTIVITY_CURVES = (
    (GpuSeries.BUSY_PCT, "busy", "s1"),
    (GpuSeries.SM_PCT, "SM", "s3"),
    (GpuSeries.TENSOR_PCT, "tensor", "s2"),
)


@dataclass(frozen=True)
class Timeline:
    """The time axis, in seconds from the first step.

    Until there is one it counts from the start. After that, loading would dwarf a short run.
    """

    origin: float
    x_range: tuple[float, float]
    moment: float | None
    """The Unix time to read values at. None means the latest."""
    cursor: float | None

    @classmethod
    def of(cls, run: RunData, view: View) -> "Timeline":
        ends = run.lead.series[StepSeries.TIME]
        origin = ends.first if ends.first and len(ends) > 1 else run.meta.created
        # After the last step the card idles, and that says nothing about the run.
        finished = not run.live or run.lead.steps == run.exact_steps
        end = ends.last if finished and ends.last else run.latest_t
        moment = ends.at(view.cursor) if view.cursor else None
        if run.traits.is_attached:  # Its steps came before it was watched, or come in bursts.
            origin, end = run.meta.created, run.latest_t
        cursor = None if moment is None else moment - origin
        return cls(origin, (0, end - origin), moment or (end if finished else None), cursor)

    def chart(self, curves: list[Curve], include: tuple[float, ...]) -> Chart:
        return Chart(curves=curves, x_range=self.x_range, seconds=True, include=include, cursor=self.cursor)


def memory(run: RunData, metrics: Metrics, view: View) -> Panel:
    timeline, card = Timeline.of(run, view), _card(run)
    series, device = run.lead.series, run.lead.device
    if not len(series[StepSeries.PEAK_MEM_GB]) and not (card and len(card.series[GpuSeries.USED_BYTES])):
        return ram(run, metrics, view)
    curves: list[Curve] = []
    legend: list[tuple[int, str, str, float | None]] = []
    for name, label, style in _ALLOCATOR_CURVES:
        if len(series[name]):
            legend.append((len(curves), style, label, series[name].at(view.cursor)))
            curves.append(
                _by_time(view.curve(series[name], len(curves), style), series[StepSeries.TIME], timeline)
            )
    if card and run.traits.is_attached and len(own := card.series[GpuSeries.OWN_BYTES]):
        legend.append((len(curves), "s4", "this process", _gb(own.at(timeline.moment))))
        curves.append(view.curve(own, len(curves), "s4", shift=timeline.origin, scale=1 / GB))
    if card and len(used := card.series[GpuSeries.USED_BYTES]):
        legend.append((len(curves), "s5", "whole device", _gb(used.at(timeline.moment))))
        curves.append(view.curve(used, len(curves), "s5", shift=timeline.origin, scale=1 / GB))
    total_gb = _gb((card.info.memory_bytes if card else None) or (device.memory_bytes if device else None))
    limit = run.config.checks.max_peak_mem_gb
    chart = timeline.chart(curves, (0,))
    panel = Panel(
        name="VRAM",
        readings=[_share(legend[0][3], total_gb), muted(f"limit {limit:g}") if limit is not None else []],
        chart=chart if limit is None else replace(chart, limit=(limit, f"pass below {limit:g} GB")),
        caption=[view.key(index, style, label, number(value)) for index, style, label, value in legend],
        short_caption=[view.key(index, style, label.split()[-1]) for index, style, label, _ in legend],
    )
    split = split_at(run.lead, view.cursor)
    return _with_the_split(panel, split, view) if split else panel


def _with_the_split(panel: Panel, split_gb: dict[str, float], view: View) -> Panel:
    """Adds the bar of what torch holds. Its legend comes first, as the title already reads off the peak."""
    marks = swatches(view)
    shown = {part: gb for part, gb in split_gb.items() if gb > 0}
    return replace(
        panel,
        split=[(gb, marks[part]) for part, gb in shown.items()],
        caption=[[marks[part], *muted(f" {part} "), *text(number(gb))] for part, gb in shown.items()]
        + panel.caption,
        short_caption=[[marks[part], *muted(_SHORT_PARTS[part])] for part in shown] + panel.short_caption,
    )


def utilization(run: RunData, metrics: Metrics, view: View) -> Panel:
    timeline, card = Timeline.of(run, view), _card(run)
    if card is None:
        return cpu(run, metrics, view)
    if card.lost:
        return Panel(name="GPU", readings=[strong("lost", "bad")], why_empty="The GPU fell off the bus.")
    shown = [
        (card.series[name], label, style) for name, label, style in _ACTIVITY_CURVES if len(card.series[name])
    ]
    if not shown:
        return Panel(name="GPU", why_empty="NVML gives no utilization for this card, as under MIG.")
    curves = [
        view.curve(series, i, style, shift=timeline.origin) for i, (series, _, style) in enumerate(shown)
    ]
    values = [_whole(series.at(timeline.moment), "%") for series, _, _ in shown]
    readings = [
        text(f"{label} ", style) + strong(value)
        for (_, label, style), value in zip(shown, values, strict=True)
    ]
    vitals = _vitals(card, timeline.moment)
    legend = [view.key(index, style, label) for index, (_, label, style) in enumerate(shown)]
    return Panel(
        name="GPU" if len(run.cards) == 1 else f"GPU {card.info.index}",
        readings=readings,
        chart=timeline.chart(curves, (0, 100)),
        caption=_host_readings(run, timeline) + vitals + legend,
        short_caption=_host_readings(run, timeline) + vitals,
    )


def _host_readings(run: RunData, timeline: Timeline) -> list[Line]:
    """An attached process's CPU and RAM, whose charts may be on a later page."""
    series = run.nodes[0].series
    cpu_pct = series[HostSeries.CPU_PCT].at(timeline.moment)
    if not run.traits.is_attached or cpu_pct is None:
        return []
    ram_gb = _gb(series[HostSeries.RAM_BYTES].at(timeline.moment))
    return [muted("CPU ") + text(_whole(cpu_pct, "%")), muted("RAM ") + text(f"{number(ram_gb)} GB")]


def _card(run: RunData) -> Card | None:
    """The card to chart. Until a rank names its own, the fullest one is the best guess."""
    if run.traits.is_attached:  # It may be on none.
        return next(iter(run.used_cards), None)
    unnamed = run.lead.device is None or run.lead.device.kind == "unknown"
    if unnamed and run.config.device != "cpu" and (not run.traits.has_worker or len(run.cards) == 1):
        return _fullest(run.cards.values())
    if run.lead.facts.other_cards:  # The allocator's figures are those of the fullest.
        return _fullest(run.used_cards)
    return run.card_of(run.lead) or next(iter(run.used_cards), None)


def _fullest(cards: Iterable[Card]) -> Card | None:
    return max(cards, key=lambda card: card.series[GpuSeries.USED_BYTES].y.max(initial=0), default=None)


def _vitals(card: Card, moment: float | None) -> list[Line]:
    power_w = card.series[GpuSeries.POWER_W].at(moment)
    temperature_c = card.series[GpuSeries.TEMPERATURE_C].at(moment)
    clock_mhz = card.series[GpuSeries.CLOCK_MHZ].at(moment)
    mask = card.series[GpuSeries.CLOCK_EVENTS].at(moment)
    power_limit = muted(f" of {card.info.power_limit_w:.0f}") if card.info.power_limit_w else []
    return [
        *(strong(f"! {reason}", "bad") for reason in specs.slowdown_reasons(mask)),
        text(_whole(power_w, " W")) + power_limit if power_w is not None else [],
        text(_whole(temperature_c, " °C")) if temperature_c is not None else [],
        text(_whole(clock_mhz, " MHz")) if clock_mhz is not None else [],
        muted("power cap") if int(mask or 0) & specs.POWER_CAP else [],
    ]


def ram(run: RunData, metrics: Metrics, view: View) -> Panel:
    timeline = Timeline.of(run, view)
    series, host = run.nodes[0].series[HostSeries.RAM_BYTES], run.nodes[0].host
    if not len(series):
        return Panel(name="RAM", why_empty=status.waiting_for(run, "memory reading"))
    return Panel(
        name="RAM",
        readings=[_share(_gb(series.at(timeline.moment)), _gb(host.ram_bytes if host else None))],
        chart=timeline.chart([view.curve(series, 0, "s4", shift=timeline.origin, scale=1 / GB)], (0,)),
        caption=[] if _card(run) else [muted(f"No VRAM: {_why_no_gpu(run)}")],
    )


def cpu(run: RunData, metrics: Metrics, view: View) -> Panel:
    timeline = Timeline.of(run, view)
    series, host = run.nodes[0].series[HostSeries.CPU_PCT], run.nodes[0].host
    if not len(series):
        return Panel(name="CPU", why_empty=status.waiting_for(run, "CPU reading"))
    cores = muted(f" of {plural(host.cores, 'core')}") if host else []
    return Panel(
        name="CPU",
        readings=[strong(_whole(series.at(timeline.moment), "%")) + cores],
        chart=timeline.chart([view.curve(series, 0, "s3", shift=timeline.origin)], (0, 100)),
        caption=[] if _card(run) else [muted(f"No GPU chart: {_why_no_gpu(run)}")],
    )


def _why_no_gpu(run: RunData) -> str:
    host = run.nodes[0].host
    if run.on_cpu:
        return "running on the CPU"
    if host and host.nvml_problem:
        return host.nvml_problem
    if run.traits.is_attached:
        return "its card is not known" if run.has_notice(Topic.UNKNOWN_CARD) else "it is on no GPU"
    return "NVML does not list this device" if run.lead.device else "no device chosen yet"


def _by_time(curve: Curve, ends: Series, timeline: Timeline) -> Curve:
    steps, times = ends.outline()
    return replace(curve, x=np.interp(curve.x, steps, times) - timeline.origin) if len(steps) else curve


def _share(used_gb: float | None, total_gb: float | None) -> Line:
    return strong(number(used_gb)) + muted(f" of {number(total_gb)} GB" if total_gb else " GB")


def _gb(size_bytes: float | None) -> float | None:
    return None if size_bytes is None else size_bytes / GB


def _whole(value: float | None, unit: str) -> str:
    return UNKNOWN if value is None else f"{value:.0f}{unit}"
