"""The list of all runs."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import OptionList

from gputui.analysis.history import Latest
from gputui.report import listings
from gputui.report.lines import gap, muted, strong
from gputui.tui.screens.base import Page, footer
from gputui.tui.theme import rich_text
from gputui.tui.widgets.lines import Lines
from gputui.units import plural


class RunsScreen(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "open", priority=True, tooltip="Open the run"),
        Binding("escape", "leave", "back", tooltip="Go back"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._latest = Latest()
        self._latest.refresh()
        self._list = OptionList(classes="framed")

    def compose(self) -> ComposeResult:
        title = strong("Runs", "accent") + gap(2) + muted(plural(len(self._latest.runs), "run"))
        yield Lines(lambda cells: [title], classes="bar")
        rows = listings.runs(
            [verdict for _, verdict in self._latest.runs], self.app.size.width - 4, heads=False
        )
        yield self._list.add_options(rich_text(row, self.app) for row in rows)
        yield footer()

    def on_mount(self) -> None:
        self._list.action_first()

    def action_open(self) -> None:
        if self._list.highlighted is not None:
            self.gputui.open_run(self._latest.runs[self._list.highlighted][0])
