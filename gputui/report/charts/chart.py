"""A chart of any series at any size: curves, ticks, a limit line, marks and a cursor."""

from dataclasses import dataclass
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from gputui.data.series import Floats, Series
from gputui.report.charts import axes, canvas
from gputui.report.charts.canvas import Curve
from gputui.report.text.lines import Line, Span, gap

MARKERS = ("braille", "·", "+", "o", "*", "#", "~", "=")
"""What tells curves apart where there is no colour."""
_MIN_CELLS_BETWEEN_MARKS = 3


class Mark(NamedTuple):
    """Something that happened at an x. It gets an upright line, and its label where there is room."""

    x: float
    label: str
    style: str


@dataclass(frozen=True, kw_only=True)
class Chart:
    curves: list[Curve]
    """The first is the main one, and lies on top."""
    x_range: tuple[float, float]
    seconds: bool = False
    include: tuple[float, ...] = ()
    """Values that a linear axis must reach, such as 0."""
    log: bool = False
    limit: tuple[float, str] | None = None
    cursor: float | None = None
    point: tuple[float, float, str] | None = None
    """The x, the y and the style of a point to mark, such as the best."""
    marks: tuple[Mark, ...] = ()
    """Of those that share a line, the last is named where there is room for only one."""


def points(series: Series, *, smooth: bool) -> tuple[Floats, Floats]:
    if not smooth or len(series) < 3:
        return series.outline()
    x, y = series.means()
    # A centred window, which narrows towards the ends, neither lags nor drags them towards the middle.
    index = np.arange(len(y))
    reach = np.minimum(max(len(y) // 40, 1), np.minimum(index, index[::-1]))
    finite = np.isfinite(y)
    sums = np.concatenate([[0], np.cumsum(np.where(finite, np.clip(y, -1e300, 1e300), 0))])
    counts = np.concatenate([[0], np.cumsum(finite)])
    start, stop = index - reach, index + reach + 1
    return x, np.where(finite, (sums[stop] - sums[start]) / np.maximum(counts[stop] - counts[start], 1), y)


def draw(chart: Chart, columns: int, rows: int) -> list[Line]:
    """Draws a chart as exactly `rows` lines, none wider than `columns`."""
    height = rows - (2 if rows >= 12 else 1 if rows >= 4 else 0)
    curves = [_within(curve, chart.x_range) for curve in chart.curves]
    limit = [min(max(chart.limit[0], -axes.LARGEST), axes.LARGEST)] if chart.limit else []
    values = np.concatenate([*(curve.y for curve in curves), limit])
    y_axis = axes.spanning(values, max(height, 1), log=chart.log, include=chart.include)
    labels = {y_axis.cell(value, height): label for value, label in y_axis.ticks}
    margin = max([3, *map(len, labels.values())])
    width = columns - margin - 1
    if width < 2 or height < 1:
        return [[] for _ in range(rows)]
    x_axis = axes.horizontal(*chart.x_range, width, seconds=chart.seconds)
    scaled = [_scaled(curve, x_axis, y_axis, 2 * width) for curve in curves]
    grid = canvas.draw(scaled[::-1], width, height)[::-1]
    if chart.limit:
        value, label = chart.limit
        _draw_limit(grid, y_axis.cell(value, 4 * height), (label, label.split(" ", 2)[-1]))
    _draw_marks(grid[::-1], chart.marks, x_axis)
    if chart.cursor is not None and (column := x_axis.cell(chart.cursor, width)) is not None:
        for row in grid:
            row[column] = Span(row[column].text.strip() or "┊", bold=True)
    if chart.point:
        x, y, style = chart.point
        column, level = x_axis.cell(x, width), y_axis.cell(y, height)
        if column is not None and level is not None:
            grid[level][column] = Span("●", style, True)
    for curve in curves[:1]:
        for share in x_axis.scale(curve.x[~np.isfinite(curve.y)]):
            grid[-1][int(share * width)] = Span("×", "bad", True)
    lines = [
        [Span(labels.get(index, "").rjust(margin), "muted"), Span("┤" if index in labels else "│", "faint")]
        + _merged(row)
        for index, row in enumerate(grid)
    ]
    return lines[::-1] + _x_rows(x_axis, margin, width)[2 - (rows - height) :]


def _within(curve: Curve, x_range: tuple[float, float]) -> Curve:
    shown = (curve.x >= x_range[0]) & (curve.x <= x_range[1])
    y = curve.y[shown]
    y = np.where(np.isfinite(y), np.clip(y, -axes.LARGEST, axes.LARGEST), y)
    return Curve(curve.x[shown], y, curve.style, curve.marker)


def _scaled(curve: Curve, x_axis: axes.Axis, y_axis: axes.Axis, dots: int) -> Curve:
    """Keeps the lowest and the highest point of each column of dots, so that no spike is lost."""
    x, y = x_axis.scale(curve.x), y_axis.scale(curve.y)
    if len(x) > 2 * dots:
        column = (x * dots).astype(int)
        starts = np.flatnonzero(np.diff(column, prepend=-1))
        lowest, highest = np.lexsort((y, column))[starts], np.lexsort((-y, column))[starts]
        keep = np.union1d(lowest, highest)
        x, y = x[keep], y[keep]
    return Curve(x, y, curve.style, curve.marker)


def _draw_limit(grid: list[list[Span]], dot: int | None, labels: tuple[str, ...]) -> None:
    """Draws the limit line, with the first label that fits. Braille places it to a quarter of a row."""
    if dot is None:
        return
    row = grid[dot // 4]
    free = "".join(" " if cell.text == " " else "#" for cell in row)
    places = ((free.rfind(" " * (len(label) + 2)), f" {label} ") for label in labels)
    start, label = next((place for place in places if place[0] >= 0), (0, ""))
    for column, cell in enumerate(row):
        if start <= column < start + len(label):
            row[column] = Span(label[column - start], "warn")
        elif cell.text == " ":
            row[column] = Span("⡀⠄⠂⠁"[dot % 4], "warn")


def _draw_marks(rows: list[list[Span]], marks: tuple[Mark, ...], x_axis: axes.Axis) -> None:
    """Marks of one style that lie close together share the first one's line. Nothing covers a curve."""
    lines: dict[tuple[int, str], list[Mark]] = {}
    for mark in sorted(marks):
        if (column := x_axis.cell(mark.x, len(rows[0]))) is not None:
            near = (
                (first, style)
                for first, style in lines
                if style == mark.style and column - first < _MIN_CELLS_BETWEEN_MARKS
            )
            lines.setdefault(next(near, (column, mark.style)), []).append(mark)
    for column, style in lines:
        for row in rows:
            if row[column].text == " ":
                row[column] = Span("╎", "faint" if style == "muted" else style)
    for (column, style), sharing in lines.items():
        labels = [mark.label for mark in marks if mark in sharing]
        shorter = [f"{labels[-1]} +{len(labels) - 1}"] if len(labels) > 1 else []
        for label in (", ".join(labels), *shorter):
            if _write_beside(rows, column, label, style):
                break


def _write_beside(rows: list[list[Span]], column: int, label: str, style: str) -> bool:
    """In the highest row with room, to the right or else the left. It crosses other marks only if it must."""
    # A curve that falls steeply at the mark can hide its whole line.
    on_the_line = [row for row in rows if row[column].text == "╎"] or rows
    for may_cover, start in product((" ", " ╎"), (column + 1, column - len(label))):
        end = start + len(label)
        for row in on_the_line if start >= 0 and end <= len(rows[0]) else ():
            beside = row[end : end + 1] if start > column else row[max(start - 1, 0) : start]
            if all(cell.text in may_cover for cell in row[start:end] + beside):
                row[start:end] = [Span(letter, style) for letter in label]
                return True
    return False


def _merged(cells: list[Span]) -> Line:
    runs = groupby(cells, key=lambda cell: (cell.style, cell.bold))
    return [Span("".join(cell.text for cell in run), *appearance) for appearance, run in runs]


def _x_rows(axis: axes.Axis, margin: int, width: int) -> list[Line]:
    rule, labels = ["─"] * width, ""
    for value, label in axis.ticks:
        column = axis.cell(value, width) or 0
        start = min(max(column - len(label) // 2, 0), width - len(label))
        if not labels or start > len(labels):
            rule[column] = "┬"
            labels = labels.ljust(start) + label
    return [[*gap(margin), Span("└" + "".join(rule), "faint")], [*gap(margin + 1), Span(labels, "muted")]]
