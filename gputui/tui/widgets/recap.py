"""A finished run's first charts, at a glance."""

from functools import partial
from typing import TYPE_CHECKING

from textual.containers import Grid

from gputui.report.text.terminal import no_color
from gputui.runs.folder import RunFolder
from gputui.tui.widgets.panel import PanelView

if TYPE_CHECKING:
    from gputui.report.panels.panel import Panel
    from gputui.runs.run import Run


class Recap(Grid):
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

            metrics, view = run.verdict().metrics, View(color=not no_color())
            self._panels = [make(run, metrics, view) for make in main_panels(run)[: len(self._views)]]

    def _panel(self, slot: int) -> "Panel | None":
        return self._panels[slot] if slot < len(self._panels) else None
