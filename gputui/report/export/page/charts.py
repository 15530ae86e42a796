"""Chooses the HTML export's charts and bars, and the series in each."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element

import numpy as np

from gputui.analysis.metrics import logged, loss
from gputui.analysis.metrics.summaries import VAL_LOSS
from gputui.analysis.verdict import Verdict
from gputui.data.run import RunData
from gputui.data.series import Floats, Series
from gputui.protocol.series import GpuSeries, HostSeries, Role, StepSeries, with_role
from gputui.report.charts.chart import points
from gputui.report.export.page.plot import Plot, Trace, draw
from gputui.report.export.page.tags import group, tag
from gputui.units import GB, milliseconds, number, percent, quantity

_SMOOTHED_FROM = 100
_LOG_FROM_RATIO = 200
_PLAIN_PARTS = ("other", "cached", "idle")


def loss_chart(run: RunData) -> Element | None:
    training, validation = loss.curve(run), logged.curves(run).get(VAL_LOSS)
    traces, legend, best = _traces("train", training, "s1"), [], None
    if len(training):
        legend.append(_key("s1", "training, smoothed" if len(traces) > 1 else "training"))
    if validation:
        traces.append(Trace("val", *validation.outline(), "s3"))
        legend.append(_key("s3", "validation"))
        summary = logged.summary(validation)
        if summary.min is not None and summary.min_step is not None:
            label = f"best {number(summary.min, 4)} at step {summary.min_step:,}"
            legend.append(tag("span", tag("i.ring.s3"), label))
            best = summary.min_step, summary.min, "s3"
    if not traces:
        return None
    log = all(_spans_decades(trace.y) for trace in traces if trace.label)
    plot = Plot(
        name="the loss", traces=traces, x_range=_steps(run, traces), log=log, point=best, is_wide=True
    )
    note = tag("span.legend", *legend, tag("span", "by step, on a log scale" if log else "by step"))
    return tag("figure.card.wide", tag("figcaption", tag("b", "Loss"), note), draw(plot))


def own_metrics(run: RunData) -> list[Element | None]:
    """A chart of each of the job's metrics that changes, and a table of those that do not."""
    charts, constants = [], []
    for name, series in logged.curves(run).items():
        if name == VAL_LOSS:
            continue
        summary = logged.summary(series)
        if summary.min == summary.max and series.first_non_finite() is None:
            constants.append(tag("span", f"{name} ", tag("b", f"{summary.last:g}")))
            continue
        note = f"last {number(summary.last, 4)}"
        if summary.min is not None:
            note += f" · lowest {number(summary.min, 4)} · highest {number(summary.max, 4)}"
        traces = _traces("value", series, "s2")
        charts.append(_figure(Plot(name=name, traces=traces, x_range=_steps(run, traces)), note))
    heading = [tag("b", "Constant")] if constants else []
    return [group("div.grid", charts), group("p.card.legend", [*heading, *constants])]


def machine_charts(run: RunData, verdict: Verdict) -> Element | None:
    lead, metrics, figures = run.lead, verdict.metrics, []
    if len(lead.timed_ms):
        traces, note = _traces("ms", lead.timed_ms, "s1"), f"median {milliseconds(metrics.median_step_ms)}"
        # One long pause would flatten all the rest.
        ceiling = max(4 * (metrics.p95_step_ms or np.inf), 2 * (metrics.plain_step_ms or 0))
        longest = float(lead.timed_ms.y.max())
        note += f" · up to {milliseconds(longest)}" if longest > ceiling else ""
        plot = Plot(
            name="Step time, ms", traces=traces, x_range=_steps(run, traces), include=(0,), ceiling=ceiling
        )
        figures.append(_figure(plot, note))
    by_step = {
        "TFLOP/s": lead.series[StepSeries.TFLOPS],
        "Peak VRAM, GB": lead.series[StepSeries.PEAK_MEM_GB],
    }
    for declared in with_role(Role.CHARTED):
        if declared not in logged.curves(run) and len(set(lead.series[declared].outline()[1])) > 1:
            by_step[", ".join(filter(None, [str(declared), declared.unit]))] = lead.series[declared]
    for name, series in by_step.items():
        if traces := _traces("value", series, "s4"):
            plot = Plot(name=name, traces=traces, x_range=_steps(run, traces), include=(0,))
            figures.append(_figure(plot, f"last {number(series.last)}"))
    return group("div.grid", [*figures, *_sampled(run)])


def time_bar(verdict: Verdict) -> Element | None:
    shares = verdict.metrics.time_pct or {}
    return _bar(
        "Wall time", {part: (pct, percent(pct) if pct >= 1 else "<1%") for part, pct in shares.items()}
    )


def memory_bar(verdict: Verdict) -> Element | None:
    sizes = verdict.metrics.memory_gb or {}
    return _bar("VRAM", {part: (gb, quantity(gb, "GB")) for part, gb in sizes.items()})


def profile_bar(verdict: Verdict) -> Element | None:
    times = verdict.metrics.profile_ms
    return _bar("A profiled step", {part: (ms, milliseconds(ms)) for part, ms in times.items()})


def _sampled(run: RunData) -> list[Element]:
    """The readings of the first card or, with none, of the host, since the run began."""
    if run.used_cards:
        card = run.used_cards[0].series
        readings = [
            ("GPU busy", "%", card[GpuSeries.BUSY_PCT], 1.0),
            ("Power", "W", card[GpuSeries.POWER_W], 1),
        ]
    else:
        host = run.nodes[0].series
        readings = [
            ("RAM", "GB", host[HostSeries.RAM_BYTES], 1 / GB),
            ("CPU", "%", host[HostSeries.CPU_PCT], 1),
        ]
    figures = []
    for name, unit, series, scale in readings:
        if len(series) > 1:
            times, values = series.outline()
            trace = Trace(unit, times - run.meta.created, values * scale, "s1")
            plot = Plot(
                name=f"{name}, {unit}",
                traces=[trace],
                x_range=(0, float(trace.x[-1])),
                seconds=True,
                include=(0, 100) if unit == "%" else (0,),
            )
            figures.append(_figure(plot, f"peak {quantity(float(trace.y.max()), unit)}"))
    return figures


def _traces(label: str, series: Series, style: str) -> list[Trace]:
    """A long series is smoothed, with its real values faint behind."""
    if len(series) < _SMOOTHED_FROM:
        return [Trace(label, *series.outline(), style)] if len(series) else []
    x, y = points(series, smooth=True)
    return [Trace("", *series.outline(), style), Trace(f"{label}, smoothed", x, y, style)]


def _steps(run: RunData, traces: list[Trace]) -> tuple[float, float]:
    first = min(run.steps_before, *(float(trace.x[0]) for trace in traces))
    return first, max(run.lead.steps, *(float(trace.x[-1]) for trace in traces))


def _spans_decades(values: Floats) -> bool:
    finite = values[np.isfinite(values)]
    return len(finite) > 0 and finite.min() > 0 and bool(finite.max() / _LOG_FROM_RATIO > finite.min())


def _figure(plot: Plot, note: str) -> Element:
    return tag("figure.card", tag("figcaption", tag("b", plot.name), tag("span", note)), draw(plot))


def _key(style: str, label: str, value: str = "") -> Element:
    return tag("span", tag(f"i.{style}"), f"{label} ", tag("b", value) if value else None)


def _bar(name: str, parts: Mapping[str, tuple[float, str]]) -> Element | None:
    """A bar of parts, each with its size and how that is written."""
    pieces, legend = [], []
    for index, (part, (size, label)) in enumerate(parts.items()):
        if 0 < size < np.inf:
            style = "plain" if part in _PLAIN_PARTS else f"s{index % 6 + 1}"
            share = size / sum(other for other, _ in parts.values() if 0 < other < np.inf)
            pieces.append(tag(f"span.{style}", style=f"flex-grow:{100 * share:.2f}", title=f"{part} {label}"))
            legend.append(_key(style, part, label))
    if not pieces:
        return None
    caption = tag("figcaption", tag("b", name))
    return tag("figure.card", caption, tag("div.bar", *pieces), tag("p.legend", *legend))
