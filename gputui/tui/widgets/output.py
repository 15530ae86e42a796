"""The pane with a job's own output, and the line under it on which the user types to the job."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widgets import Input

from gputui.errors import UsageError
from gputui.report.text.lines import Line, Span, muted, wrap
from gputui.runs.folder import END_OF_INPUT, RunFolder
from gputui.runs.output import Output, prompt_in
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


class StdinInput(Input):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "send", "send"),
        Binding("ctrl+d", "end_input", "end of input"),
        Binding("escape", "close", "stop typing"),
    ]

    def __init__(self, folder: RunFolder, echo: Callable[[str], None]) -> None:
        super().__init__(placeholder="a line for the command", compact=True)
        self.display = False
        self._folder = folder
        self._echo = echo
        self._answered_at = 0.0

    def open(self) -> None:
        self.display = True
        self.screen.set_focus(self)

    def action_close(self) -> None:
        self.display = False
        self.screen.set_focus(None)

    def unanswered_prompt(self) -> str | None:
        if self.display or not self._folder.meta.takes_typing:
            return None
        return prompt_in(self._folder.output_path(), self._answered_at)

    def action_send(self) -> None:
        if self._send(self.value):
            self._echo(self.value)
            self.value = ""

    def action_end_input(self) -> None:
        if not self.value and self._send(END_OF_INPUT):
            self.action_close()

    def _send(self, line: str) -> bool:
        try:
            self._folder.type_line(line)
        except UsageError as error:
            self.notify(str(error), severity="error", markup=False)
            return False
        self._answered_at = time.time()
        return True
