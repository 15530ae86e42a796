"""Small questions, and the list of keys."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.dom import DOMNode
from textual.screen import ModalScreen, Screen

from gputui.report.text.lines import Line, muted, strong, table, text, wrap
from gputui.tui.screens.base import STYLES
from gputui.tui.widgets.lines import Lines

Answer = TypeVar("Answer")

KILL = "kill it at once, with no chance to save"


class Dialog(ModalScreen[Answer | None]):
    CSS_PATH = STYLES

    def answer(self, answer: Answer | None) -> None:
        """Closes the dialog, once only: over a slow link a repeated key arrives after it has closed."""
        if self.is_active:
            self.dismiss(answer)

    def action_cancel(self) -> None:
        self.answer(None)


class Choice(Dialog[str]):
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
        rows = [[strong(key, "accent"), text(words)] for key, words in self._answers.items()]
        rows.append([strong("esc", "accent"), muted("cancel")])
        details = [*self._details(cells), []] if self._details else []
        return [*wrap(strong(self._question), cells), [], *details, *table(rows, cells, "r")]


def bindings_of(screen: Screen[Any]) -> list[tuple[str, Binding, DOMNode]]:
    """The keys, binding and owner of each action that applies now. Ours are those that have a tooltip."""
    actions: dict[str, tuple[list[str], Binding, DOMNode]] = {}
    for node, binding, enabled, _ in screen.active_bindings.values():
        if enabled and binding.tooltip and not binding.system and node in (screen, screen.app):
            keys = actions.setdefault(binding.action, ([], binding, node))[0]
            keys.append(screen.app.get_key_display(binding))
    return [(" ".join(dict.fromkeys(keys)), binding, node) for keys, binding, node in actions.values()]


class Sheet(Dialog[None]):
    """Text to read."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "cancel", "close")]

    def __init__(self, heading: str, source: Callable[[int], list[Line]]) -> None:
        super().__init__()
        self._heading = heading
        self._source = source

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog") as box:
            box.border_title, box.border_subtitle = self._heading, "esc close"
            yield Lines(self._source)


def help_for(screen: Screen[Any]) -> Sheet:
    rows = [[strong(keys, "accent"), text(binding.tooltip)] for keys, binding, _ in bindings_of(screen)]
    return Sheet("Keys", lambda cells: table(rows, cells, "r"))
