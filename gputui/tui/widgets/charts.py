"""The live screen's grid of charts, a page at a time, with one of them perhaps zoomed."""

from collections.abc import Callable
from functools import partial

from textual.containers import Grid

from gputui.data.run import RunData
from gputui.report.panels.pages import MOST_PER_PAGE, PanelMaker, listing, pages
from gputui.report.panels.panel import Panel
from gputui.tui.widgets.panel import PanelView


class Charts(Grid):
    def __init__(self, run: RunData, make: Callable[[PanelMaker], Panel]) -> None:
        self.page = 0
        self.zoomed: int | None = None
        self._run, self._make = run, make
        self._pages = pages(run)
        self._views = [PanelView(partial(self._panel, slot), str(slot + 1)) for slot in range(MOST_PER_PAGE)]
        super().__init__(*self._views, id="panels")

    @property
    def page_count(self) -> int:
        return len(self._pages)

    @property
    def widest(self) -> int:
        return max(1, *(view.size.width for view in self._views))

    def zoom(self, slot: int) -> None:
        self.zoomed = None if slot == self.zoomed or slot >= len(self._pages[self.page]) else slot

    def turn(self, by: int) -> None:
        self.page = (self.page + by) % len(self._pages)
        self.zoomed = None

    def show(self, metric: str) -> None:
        self._pages = pages(self._run)
        if place := next((listed.place for listed in listing(self._run) if listed.name == metric), None):
            self.page, self.zoomed = place

    def lay_out(self, most: int) -> None:
        """Shows so many panels at most. A page can go, as when the probe's steps replace printed ones."""
        self._pages = pages(self._run)
        if self.page >= len(self._pages):
            self.page = 0
            self.zoomed = None
        count = len(self._pages[self.page])
        if self.zoomed is not None and self.zoomed >= count:
            self.zoomed = None
        count = min(count, most)
        for slot, view in enumerate(self._views):
            view.display = slot < count if self.zoomed is None else slot == self.zoomed
            # An odd one out takes a whole row.
            view.set_class(slot == count - 1 and count % 2 == 1, "-alone")
        self.set_class(self.zoomed is not None, "-zoomed")

    def _panel(self, slot: int) -> Panel | None:
        makers = self._pages[self.page]
        return self._make(makers[slot]) if slot < len(makers) else None
