"""A chart in a frame, with its current value in the title."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from textual.geometry import Size

from gputui.report.text.lines import Line, muted
from gputui.tui.theme import rich_text
from gputui.tui.widgets.lines import Canvas

if TYPE_CHECKING:
    from gputui.report.panels.panel import Panel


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
