"""A dialog with a list of names, which typing narrows down."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Input

from gputui.report.text.lines import Line
from gputui.tui.screens.dialogs import Answer, Dialog
from gputui.tui.widgets.rows import Rows


class SearchDialog(Dialog[Answer]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "cancel", "cancel"),
        Binding("up", "move(-1)", show=False),
        Binding("down", "move(1)", show=False),
    ]

    def __init__(self, heading: str, keys: str) -> None:
        super().__init__()
        self._heading, self._keys = heading, keys
        self._entry = Input(placeholder="type to search", compact=True)
        self._rows = Rows(self._lines)
        self._rows.can_focus = False

    def compose(self) -> ComposeResult:
        box = Vertical(self._entry, self._rows, classes="dialog")
        box.border_title, box.border_subtitle = self._heading, self._keys
        yield box

    def on_input_changed(self, event: Input.Changed) -> None:
        event.stop()
        self._rows.cursor = 0
        self._redraw()

    def action_move(self, rows: int) -> None:
        self._rows.action_move(rows)

    @property
    def _words(self) -> list[str]:
        return self._entry.value.lower().split()

    def _matches(self, name: str) -> bool:
        return all(word in name.lower() for word in self._words)

    def _redraw(self) -> None:
        self._rows.reload()
        self._rows.refresh()

    def _lines(self, cells: int) -> list[Line]:
        """The heading, then a row for each name that matches."""
        raise NotImplementedError
