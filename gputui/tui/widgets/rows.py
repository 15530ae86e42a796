"""A list with a cursor, which draws only the rows in view."""

from collections.abc import Callable
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from gputui.report.text.lines import Line, Span
from gputui.tui.widgets.lines import strip


class Rows(ScrollView, can_focus=True):
    """A list whose `source` gives the lines for a width. The first is the heading, and stays in place."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(key, f"move({rows})", show=False)
        for key, rows in (
            ("up", -1),
            ("down", 1),
            ("pageup", -15),
            ("pagedown", 15),
            ("home", -(10**9)),
            ("end", 10**9),
        )
    ]

    def __init__(
        self, source: Callable[[int], list[Line]], id: str | None = None, *, marks_always: bool = True
    ) -> None:
        """Without `marks_always`, the cursor shows only while the list has the focus."""
        super().__init__(id=id, classes="framed")
        self.cursor = 0
        self._source = source
        self._marks_always = marks_always
        self._lines: list[Line] = []

    def reload(self) -> None:
        lines = self._source(max(self.size.width - 2, 10))
        if lines != self._lines:
            self._lines = lines
            self.virtual_size = Size(0, len(lines))
            self.action_move(0)

    def redraw(self) -> None:
        self.reload()
        self.refresh()

    def on_resize(self) -> None:
        self.reload()

    def on_click(self, event: events.Click) -> None:
        if offset := event.get_content_offset(self):
            self.action_move(offset.y + self.scroll_offset.y - 1 - self.cursor)

    def action_move(self, rows: int) -> None:
        self.cursor = max(min(self.cursor + rows, len(self._lines) - 2), 0)
        self.scroll_to_region(Region(0, self.cursor, 1, 2), animate=False, immediate=True)
        self.refresh()

    def render_line(self, y: int) -> Strip:
        index = 0 if y == 0 else y + self.scroll_offset.y  # The heads stay in place.
        if index >= len(self._lines):
            return strip([], self)
        chosen = index == self.cursor + 1 and (self._marks_always or self.has_focus)
        row = strip([Span("▸" if chosen else " ", "accent"), *self._lines[index]], self)
        if not chosen:
            return row
        return Strip(
            Segment.apply_style(row, post_style=Style(bgcolor=self.app.current_theme.panel)), row.cell_length
        )
