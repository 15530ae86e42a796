"""A panel: a title with the current value, a chart, and a caption."""

from dataclasses import dataclass, field

from gputui.data.series import Series
from gputui.report.charts import chart
from gputui.report.charts.canvas import Curve
from gputui.report.text.lines import (
    SERIES_STYLES,
    Line,
    Span,
    fit_parts,
    flow,
    gap,
    meter,
    muted,
    shortened,
    strong,
    table,
    text,
    width,
    wrap,
)
from gputui.report.text.terminal import no_color
from gputui.units import number

_SHADES = "█▓▒░▚▞▖"


@dataclass(frozen=True)
class View:
    """How the user has chosen to look at a run."""

    log: bool = False
    smooth: bool = False
    channels: bool = True
    cursor: int | None = None
    """The step at which values are read off. None means the latest."""
    color: bool = field(default_factory=lambda: not no_color())

    def curve(self, series: Series, index: int, style: str, *, shift: float = 0, scale: float = 1) -> Curve:
        x, y = chart.points(series, smooth=self.smooth)
        return Curve(x - shift, y * scale, style, self._marker(index))

    def key(self, index: int, style: str, label: str, value: str = "") -> Line:
        """A curve's entry in a legend."""
        marker = self._marker(index).replace("braille", "━")
        if not value:
            return [Span(marker, style), *muted(label)]
        return [Span(f"{marker} ", style), *muted(label), *text(f" {value}")]

    def swatch(self, index: int, style: str) -> Span:
        """One cell of a part of a bar."""
        return Span("■" if self.color else _SHADES[index % len(_SHADES)], style)

    def _marker(self, index: int) -> str:
        return chart.MARKERS[0 if self.color else index % len(chart.MARKERS)]


@dataclass(frozen=True, kw_only=True)
class Panel:
    name: str
    readings: list[Line] = field(default_factory=list)
    """The values for the title, most important first."""
    chart: "chart.Chart | None" = None
    why_empty: str = ""
    caption: list[Line] = field(default_factory=list)
    short_caption: list[Line] = field(default_factory=list)
    """The caption to use when the full one would take too many lines."""
    split: list[tuple[float, Span]] = field(default_factory=list)
    """The sizes and swatches of the parts of a bar above the caption."""

    bars: list[tuple[str, float, str]] = field(default_factory=list)
    """In place of a chart: a label, a value and a style for each."""

    def title(self, cells: int) -> Line:
        return fit_parts(
            [text(shortened(self.name, max(cells - 10, 12)), "accent", bold=True), *self.readings], cells
        )

    def body(self, columns: int, rows: int) -> list[Line]:
        if self.bars:
            top = max(value for _, value, _ in self.bars) or 1
            cells = [
                [muted(f" {label}"), strong(number(value)), meter(value / top, max(columns - 20, 0), style)]
                for label, value, style in self.bars
            ]
            spaced = [row for line in table(cells, columns, "lr", wrap_last=False) for row in ([], line)]
            return (spaced if rows >= len(spaced) else spaced[1::2])[:rows]
        if self.chart is None:
            lines = wrap(muted(self.why_empty), max(columns - 4, 1))[:rows]
            above: list[Line] = [[] for _ in range((rows - len(lines)) // 2)]
            return above + [gap((columns - width(line)) // 2) + line for line in lines]
        spare = 0 if rows < 5 else 1 if rows < 7 else 2 if rows < 16 else 3
        caption = flow(self.caption, columns)
        spare_beside_the_bar = spare - 1 if self.split else spare
        if len(caption) > (1 if rows < 10 else spare_beside_the_bar):
            short = self.short_caption or self.caption
            caption = min(flow(short, columns), flow(short, columns, 1), key=len)
        caption = caption[:spare]
        if self.split and (len(caption) < spare or rows >= 9):
            caption.insert(0, stacked_bar(self.split, columns))
        return chart.draw(self.chart, columns, rows - len(caption)) + caption


def series_style(index: int) -> str:
    return SERIES_STYLES[index % len(SERIES_STYLES)]


def stacked_bar(parts: list[tuple[float, Span]], cells: int) -> Line:
    parts = [(size, swatch) for size, swatch in parts if 0 < size < 1e300]
    total, done, line = sum(size for size, _ in parts) or 1, 0.0, []
    for size, swatch in parts:
        count = round((done + size) / total * cells) - round(done / total * cells)
        line.append(Span(swatch.text * count, swatch.style))
        done += size
    return line
