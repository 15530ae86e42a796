"""A line chart as SVG. Places are percentages, so it takes any width and its text keeps its size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from gputui.data.series import Floats
from gputui.report.charts import axes
from gputui.report.export.page.tags import tag
from gputui.units import clock, number

_GRID = 1000
"""A curve is drawn on a square of this side, which is stretched to the chart."""
_MAX_DOTS = 40
_READOUTS = 40
_ROWS = 12
"""The axes choose their ticks for a terminal. This many rows give four or five."""


class Trace(NamedTuple):
    label: str
    """Its name in the readout under the pointer. With none, it is the faint background of another."""
    x: Floats
    y: Floats
    style: str


@dataclass(frozen=True, kw_only=True)
class Plot:
    name: str
    traces: Sequence[Trace]
    x_range: tuple[float, float]
    seconds: bool = False
    include: tuple[float, ...] = ()
    """Values that a linear axis must reach."""
    ceiling: float = axes.LARGEST
    """Values above it are drawn at the top."""
    log: bool = False
    point: tuple[float, float, str] | None = None
    """The x, the y and the style of a point to put a ring around."""
    is_wide: bool = False


def draw(plot: Plot) -> Element:
    values = np.concatenate([trace.y for trace in plot.traces])
    values = np.minimum(values[np.isfinite(values)], plot.ceiling)
    y_axis = axes.spanning(values, _ROWS, log=plot.log, include=plot.include)
    x_axis = axes.horizontal(*plot.x_range, 64 if plot.is_wide else 44, seconds=plot.seconds)

    def across(x: float) -> str:
        return f"{100 * x_axis.scale(np.array([x]))[0]:.2f}%"

    def down(y: float) -> str:
        return f"{100 - 100 * y_axis.scale(np.array([y]))[0]:.2f}%"

    parts = []
    for value, label in y_axis.ticks:
        parts.append(tag("line.rule", x1="0", x2="100%", y1=down(value), y2=down(value)))
        parts.append(tag("text.y", label, x="-8", y=down(value), dy="4"))
    parts += [tag("text.x", label, x=across(value), y="100%", dy="20") for value, label in x_axis.ticks]
    paths = [
        tag(f"path.{trace.style}.{'line' if trace.label else 'faint'}", d=_path(trace, x_axis, y_axis))
        for trace in plot.traces
    ]
    parts.append(tag("svg", *paths, viewBox=f"0 0 {_GRID} {_GRID}", preserveAspectRatio="none"))
    for trace in plot.traces:
        if trace.label and len(trace.x) <= _MAX_DOTS:
            shown = np.isfinite(y_axis.scale(trace.y))
            points = zip(trace.x[shown], trace.y[shown], strict=True)
            parts += [tag(f"circle.dot.{trace.style}", cx=across(x), cy=down(y), r="2.5") for x, y in points]
    if bad := [trace.x[~np.isfinite(trace.y)][0] for trace in plot.traces if not np.isfinite(trace.y).all()]:
        at = across(min(bad))
        # The label turns towards the middle, so that it stays inside the chart.
        side, dx = ("end", "-6") if x_axis.scale(np.array([min(bad)]))[0] > 0.6 else ("start", "6")
        parts.append(tag("line.broken", x1=at, x2=at, y1="0", y2="100%"))
        parts.append(tag(f"text.note.bad.{side}", "not finite", x=at, y="12", dx=dx))
    if plot.point:
        x, y, style = plot.point
        parts.append(tag(f"circle.ring.{style}", cx=across(x), cy=down(y), r="6"))
    parts += _readouts(plot, x_axis, across)
    return tag("div.plot", tag("svg", *parts, role="img", aria_label=f"A chart of {plot.name}"))


def _path(trace: Trace, x_axis: axes.Axis, y_axis: axes.Axis) -> str:
    """The line is broken where a value has no place on the axis."""
    steps, move = [], "M"
    for x, y in zip(_GRID * x_axis.scale(trace.x), _GRID * (1 - y_axis.scale(trace.y)), strict=True):
        if not np.isnan(y):
            steps.append(f"{move}{x:.1f} {y:.0f}")
        move = "M" if np.isnan(y) else "L"
    return "".join(steps)


def _readouts(plot: Plot, x_axis: axes.Axis, across: Callable[[float], str]) -> list[Element]:
    """Strips that show the values under the pointer. The style sheet hides each until then."""
    traces = [trace for trace in plot.traces if trace.label and len(trace.x)]
    if not traces:
        return []
    strips, width = [], 100 / _READOUTS
    for index in range(_READOUTS):
        middle = x_axis.low + (index + 0.5) / _READOUTS * (x_axis.high - x_axis.low)
        # The sparsest curve decides the place, so that its value is one that was measured there.
        sparsest = min(traces, key=lambda trace: len(trace.x) if len(trace.x) > 2 else np.inf)
        x = float(sparsest.x[np.abs(sparsest.x - middle).argmin()])
        readings = [clock(x) if plot.seconds else f"step {int(x):,}"]
        for trace in traces:
            if trace.x[0] <= x <= trace.x[-1]:
                readings.append(f"{trace.label} {number(float(trace.y[np.abs(trace.x - x).argmin()]), 4)}")
        strips.append(
            tag(
                "g.readout",
                tag("rect", x=f"{index * width:g}%", width=f"{width:g}%", height="100%"),
                tag("line", x1=across(x), x2=across(x), y1="0", y2="100%"),
                tag("text", " · ".join(readings), x="100%", y="-5"),
            )
        )
    return strips
