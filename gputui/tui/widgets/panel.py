"""Widgets for framed charts: one with its current value in the title, and a finished run's main ones."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from textual.containers import Grid
from textual.geometry import Size

from gputui.report.text.lines import Line, muted
from gputui.runs.folder import RunFolder
from gputui.tui.theme import rich_text
from gputui.tui.widgets.lines import Canvas

if TYPE_CHECKING:
    from gputui.report.panels.panel import Panel
    from gputui.runs.run import Run


class PanelView(Canvas):
    def __init__(self, source: "Callable[[], Panel | None]", key: str = "") -> None:
        super().__init__(classes="framed")
        self._source = source
        self._key = key
        self._panel: Panel | None = None
        self._title: tuple[Line, bool] | None = None

    def draw(self, size: Size) -> list[Line]:
        return self._panel.body(size.width, size.height) if self._panel else []

    def redraw(self) -> None:
        self._panel = self._source() if self.display else None
        title = self._panel.title(self.outer_size.width - 6) if self._panel else []
        if self._title != (title, self.app.current_theme.dark):
            self._title = title, self.app.current_theme.dark
            self.border_title = rich_text(title, self.app)
            self.border_subtitle = rich_text(muted(self._key), self.app)
        super().redraw()

    def on_resize(self) -> None:
        self.redraw()


class RunCharts(Grid):
    def __init__(self, count: int, run: "Run | None" = None) -> None:
        self._panels: list[Panel] = []
        self._folder: RunFolder | None = None
        self._views = [PanelView(partial(self._panel, slot)) for slot in range(count)]
        super().__init__(*self._views)
        self._take(run)

    def show(self, folder: RunFolder | None) -> None:
        if (folder and folder.path) != (self._folder and self._folder.path):
            from gputui.runs.run import Run

            self._take(Run(folder) if folder else None)
            for view in self._views:
                view.redraw()

    def _take(self, run: "Run | None") -> None:
        self._folder = run.folder if run else None
        self.set_class(run is not None and run.lead.steps > 0, "-filled")
        if run:
            # Imported late, so that the home screen does not wait for numpy and plotext.
            from gputui.report.panels.pages import main_panels
            from gputui.report.panels.panel import View

            metrics, view = run.verdict().metrics, View()
            self._panels = [make(run, metrics, view) for make in main_panels(run)[: len(self._views)]]

    def _panel(self, slot: int) -> "Panel | None":
        return self._panels[slot] if slot < len(self._panels) else None
