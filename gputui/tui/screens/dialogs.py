"""The base class of dialogs, a question answered with one key, and a text to read, such as the help."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen, Screen
from textual.widget import Widget

from gputui.report.text.lines import Line, muted, strong, table, text, wrap
from gputui.tui import keys
from gputui.tui.screens.base import STYLES
from gputui.tui.widgets.lines import Lines

Answer = TypeVar("Answer")

KILL = "kill it at once, with no chance to save"


class Dialog(ModalScreen[Answer | None]):
    CSS_PATH = STYLES
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "cancel", "cancel")]

    def answer(self, answer: Answer | None) -> None:
        """Closes the dialog, once only: over a slow link a repeated key arrives after it has closed."""
        if self.is_active:
            self.dismiss(answer)

    def action_cancel(self) -> None:
        self.answer(None)


def frame(title: str, key_hints: str, *widgets: Widget) -> Vertical:
    box = Vertical(*widgets, classes="dialog")
    box.border_title = title
    box.border_subtitle = key_hints
    return box


class ChoiceDialog(Dialog[str]):
    """A question that is answered with one key. Esc answers None."""

    def __init__(
        self, question: str, answers: dict[str, str], details: Callable[[int], list[Line]] | None = None
    ) -> None:
        super().__init__(classes="-broad" if details else None)
        self._details = details
        self._question = question
        self._answers = answers

    def compose(self) -> ComposeResult:
        yield Lines(self._lines, classes="dialog")

    def on_key(self, event: events.Key) -> None:
        event.stop()
        if event.key in self._answers or event.key == "escape":
            self.answer(event.key if event.key in self._answers else None)

    def _lines(self, cells: int) -> list[Line]:
        rows = [[strong(key, "accent"), text(meaning)] for key, meaning in self._answers.items()]
        rows.append([strong("esc", "accent"), muted("cancel")])
        details = [*self._details(cells), []] if self._details else []
        return [*wrap(strong(self._question), cells), [], *details, *table(rows, cells, "r")]


class TextDialog(Dialog[None]):
    """Text to read."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "cancel", "close")]

    def __init__(self, heading: str, source: Callable[[int], list[Line]]) -> None:
        super().__init__()
        self._heading = heading
        self._source = source

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog") as box:
            box.border_title = self._heading
            yield Lines(self._source)

    def on_resize(self) -> None:
        self.call_after_refresh(self._name_the_keys)

    def _name_the_keys(self) -> None:
        for box in self.query(VerticalScroll):
            box.border_subtitle = "↑ ↓ scroll  esc close" if box.max_scroll_y else "esc close"


def help_for(screen: Screen[Any]) -> TextDialog:
    actions = keys.explained_actions(screen)
    return TextDialog("Keys", partial(keys.help_lines, actions, spaced=screen.has_class("-tall"))).add_class(
        "-help"
    )
