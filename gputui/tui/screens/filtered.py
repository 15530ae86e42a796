"""The base class of screens whose list can be filtered."""

from textual.binding import Binding
from textual.widgets import Input

from gputui.report.text.lines import Line
from gputui.tui.screens.base import BaseScreen
from gputui.tui.widgets.rows import Rows

# With priority, so that keys which arrive in the same burst go to the filter and are not taken as commands.
FILTER = Binding("slash", "filter", "filter", key_display="/", priority=True, tooltip="Filter the list")


class FilteredScreen(BaseScreen):
    AUTO_FOCUS = "Rows"

    def __init__(self) -> None:
        super().__init__()
        self.rows = Rows(self.lines)
        self.filter = Input(placeholder="filter", compact=True, id="filter")
        self.filter.display = False

    def lines(self, cells: int) -> list[Line]:
        raise NotImplementedError

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "filter" or self.focused is not self.filter

    def redraw(self) -> None:
        self.rows.redraw()
        super().redraw()

    def on_input_changed(self) -> None:
        self.redraw()

    def on_input_submitted(self) -> None:
        self.rows.focus()

    def action_filter(self) -> None:
        self.filter.display = True
        self.set_focus(self.filter)

    def action_back(self) -> None:
        if self.filter.display:
            self.filter.value = ""
            self.filter.display = False
            self.rows.focus()
        else:
            self.action_leave()
