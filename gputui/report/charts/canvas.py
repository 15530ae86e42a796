"""Lines on a grid of cells, drawn by plotext."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import plotext

from gputui.data.series import Floats
from gputui.report.text.lines import Span

_FIRST_COLOR = 16
_CODE = re.compile(r"\x1b\[(?:38;5;(\d+)|[\d;]*)m")


@dataclass(frozen=True)
class Curve:
    x: Floats
    y: Floats
    """A y of NaN leaves a gap."""
    style: str
    marker: str = "braille"


def draw(curves: Sequence[Curve], columns: int, rows: int) -> list[list[Span]]:
    """Draws curves that are scaled to 0..1, as a span for each cell, top row first. Later ones lie on top."""
    plotext.terminal.limit(False, False)
    figure = plotext.figure
    figure.clear()
    figure.theme("colorless")
    figure.plot_size(columns, rows)
    figure.axes(False)
    for name in "xy":
        ruler = figure.ruler(name)
        ruler.lim(0, 1)
        ruler.frequency(0)
        ruler.alignment(lim="edge")
    for index, curve in enumerate(curves):
        # One NaN would abort the whole process inside plotext, so gaps are cut out and marked.
        shown = np.flatnonzero(np.isfinite(curve.y))
        if not len(shown):
            continue
        marker = plotext.marker(curve.marker, pixel=plotext.pixel(foreground=_FIRST_COLOR + index))
        signal = figure.signal(curve.x[shown].tolist(), curve.y[shown].tolist(), marker=marker).lines()
        for after_gap in np.flatnonzero(np.diff(shown) > 1):
            signal.line(int(after_gap) + 1, False)
        figure.draw(signal)
    printed = figure.build().string().split("\n")
    return [_cells(row, curves, columns) for row in (printed + [""] * rows)[:rows]]


def _cells(row: str, curves: Sequence[Curve], columns: int) -> list[Span]:
    cells: list[Span] = []
    pieces = [None, *_CODE.split(row)]
    for color, chars in zip(pieces[::2], pieces[1::2], strict=True):
        style = curves[int(color) - _FIRST_COLOR].style if color else "text"
        cells += [Span(char, style) for char in chars or ""]
    return (cells + [Span(" ")] * columns)[:columns]
