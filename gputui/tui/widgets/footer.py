"""The line of keys at the foot of a screen."""

from textual import events
from textual.geometry import Size

from gputui.report.text.lines import Line, width
from gputui.tui import keys
from gputui.tui.widgets.lines import Canvas


class KeyFooter(Canvas):
    """Shows the keys that apply, in groups. Textual's own footer would cut off those that do not fit."""

    DEFAULT_CSS = "KeyFooter { dock: bottom; }"

    def __init__(self) -> None:
        super().__init__(classes="bar")
        self._parts: list[keys.FooterPart] = []

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.redraw())

    def on_unmount(self) -> None:
        self.screen.bindings_updated_signal.unsubscribe(self)

    def on_click(self, event: events.Click) -> None:
        column = event.x - self.gutter.left
        for part in self._parts:
            if part.key and 0 <= column < width(part.line):
                self.app.simulate_key(part.key)
            column -= width(part.line)

    def draw(self, size: Size) -> list[Line]:
        self._parts = keys.footer_parts(keys.actions_of(self.screen), size.width)
        return [[span for part in self._parts for span in part.line]]
