"""The line under the output on which the user types to a command."""

import time
from collections.abc import Callable
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widgets import Input

from gputui.errors import UsageError
from gputui.runs.folder import END_OF_INPUT, RunFolder
from gputui.runs.output import prompt_in


class TypedLine(Input):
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

    def close(self) -> None:
        self.display = False
        self.screen.set_focus(None)

    def unanswered_prompt(self) -> str | None:
        if self.display or not self._folder.meta.takes_typing:
            return None
        return prompt_in(self._folder.output_path(), self._answered_at)

    def action_close(self) -> None:
        self.close()

    def action_send(self) -> None:
        if self._send(self.value):
            self._echo(self.value)
            self.value = ""

    def action_end_input(self) -> None:
        if not self.value and self._send(END_OF_INPUT):
            self.close()

    def _send(self, line: str) -> bool:
        try:
            self._folder.type_line(line)
        except UsageError as error:
            self.notify(str(error), severity="error", markup=False)
            return False
        self._answered_at = time.time()
        return True
