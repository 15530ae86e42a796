"""A finished run's main chart beside its figures, for a screen with no room for all the charts."""

from textual.containers import Horizontal
from textual.geometry import Size

from gputui.analysis.verdict import Verdict
from gputui.report.panels.pages import leading_panel
from gputui.report.panels.panel import View
from gputui.report.text.lines import Line
from gputui.report.views import verdict as parts
from gputui.runs.run import Run
from gputui.tui.widgets.lines import Canvas
from gputui.tui.widgets.panel import PanelView

_MIN_CHART_ROWS = 7
_FRAME_ROWS = 2


class FittedFigures(Canvas):
    def __init__(self, verdict: Verdict) -> None:
        super().__init__(classes="framed")
        self.border_title = "Figures"
        self._figures = verdict.figures

    def draw(self, size: Size) -> list[Line]:
        return parts.figures_within(self._figures, size.width, size.height)

    def on_resize(self) -> None:
        """The row takes what the screen has left, but never so little that a figure is hidden."""
        assert isinstance(self.parent, ChartAndFigures)
        rows = len(parts.figures_within(self._figures, self.size.width, 0))
        self.parent.reserve_rows(rows)


class ChartAndFigures(Horizontal):
    def __init__(self, run: Run, verdict: Verdict) -> None:
        self._panel = leading_panel(run, verdict.metrics, View())
        charts = [PanelView(lambda: self._panel)] if self._panel else []
        super().__init__(*charts, FittedFigures(verdict))

    def reserve_rows(self, rows: int) -> None:
        if self._panel:
            self.styles.min_height = max(rows, _MIN_CHART_ROWS) + _FRAME_ROWS
        else:
            self.styles.height = rows + _FRAME_ROWS
