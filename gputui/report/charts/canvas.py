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
class Stroke:
    x: Floats
    y: Floats
    """x and y are both in 0..1. A y of NaN leaves a gap."""
    ink: str
    marker: str = "braille"


def draw(strokes: Sequence[Stroke], columns: int, rows: int) -> list[list[Span]]:
    """Draws strokes as one span for each cell, top row first. Later strokes lie on top."""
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
    for index, stroke in enumerate(strokes):
        # One NaN would abort the whole process inside plotext, so gaps are cut out and marked.
        shown = np.flatnonzero(np.isfinite(stroke.y))
        if not len(shown):
            continue
        marker = plotext.marker(stroke.marker, pixel=plotext.pixel(foreground=_FIRST_COLOR + index))
        signal = figure.signal(stroke.x[shown].tolist(), stroke.y[shown].tolist(), marker=marker).lines()
        for after_gap in np.flatnonzero(np.diff(shown) > 1):
            signal.line(int(after_gap) + 1, False)
        figure.draw(signal)
    printed = figure.build().string().split("\n")
    return [_cells(row, strokes, columns) for row in (printed + [""] * rows)[:rows]]


def _cells(row: str, strokes: Sequence[Stroke], columns: int) -> list[Span]:
    cells: list[Span] = []
    pieces = [None, *_CODE.split(row)]
    for color, chars in zip(pieces[::2], pieces[1::2], strict=True):
        ink = strokes[int(color) - _FIRST_COLOR].ink if color else "text"
        cells += [Span(char, ink) for char in chars or ""]
    return (cells + [Span(" ")] * columns)[:columns]
