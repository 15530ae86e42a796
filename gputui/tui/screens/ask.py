"""A question that is answered with a line of text."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Input

from gputui.tui.screens.dialogs import Dialog


class Ask(Dialog[str]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "cancel", "cancel")]

    def __init__(self, what: str, value: str) -> None:
        super().__init__()
        self._entry = Input(value, compact=True)
        self._what = what

    def compose(self) -> ComposeResult:
        box = Vertical(self._entry, classes="dialog")
        box.border_title, box.border_subtitle = self._what, "enter keep  esc cancel"
        yield box

    def on_input_submitted(self) -> None:
        self.answer(self._entry.value.strip())
