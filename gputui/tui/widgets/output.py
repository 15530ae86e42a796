"""The workload's own output, as plain text."""

from pathlib import Path

from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from gputui.report.text.lines import Line, Span, muted, wrap
from gputui.runs.output import Output
from gputui.tui.widgets.lines import strip


class OutputPane(ScrollView, can_focus=False):
    def __init__(self, path: Path) -> None:
        super().__init__(classes="framed")
        self.border_title = "Output"
        self._output = Output(path)
        self._wrapped: dict[str, list[Line]] = {}
        self.lines: list[Line] = []

    def poll(self) -> None:
        if self.display and self._output.refresh():
            self._lay_out()

    def echo(self, line: str) -> None:
        self._output.refresh()
        self._output.add(line + "\n")
        self._lay_out()

    def on_resize(self) -> None:
        self._output.refresh()
        self._wrapped = {}
        self._lay_out()

    def render_line(self, y: int) -> Strip:
        row = y + self.scroll_offset.y
        return strip(self.lines[row] if row < len(self.lines) else [], self)

    def _lay_out(self) -> None:
        following, rows, cells = self.is_vertical_scroll_end, self._output.lines, max(self.size.width - 1, 20)
        self._wrapped = {row: self._wrapped.get(row) or wrap([Span(row)], cells) for row in rows}
        self.lines = [line for row in rows for line in self._wrapped[row]] or [
            muted("Nothing has been printed.")
        ]
        self.virtual_size = Size(0, len(self.lines))
        if following:
            self.scroll_end(animate=False, x_axis=False)
        self.refresh()
