"""Finding one of a run's metrics by its name."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Input

from gputui.report.panels.pages import Listed
from gputui.report.text.lines import Line, muted, shortened, table, text
from gputui.tui.screens.dialogs import Dialog
from gputui.tui.widgets.rows import Rows
from gputui.units import number


class MetricSearch(Dialog[str]):
    """Answers with the name of a metric that has a chart."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "cancel", "cancel"),
        Binding("up", "move(-1)", show=False),
        Binding("down", "move(1)", show=False),
    ]

    def __init__(self, metrics: list[Listed]) -> None:
        super().__init__()
        self._metrics = metrics
        self._entry = Input(placeholder="type to search", compact=True)
        self._rows = Rows(self._lines)
        self._rows.can_focus = False

    def compose(self) -> ComposeResult:
        box = Vertical(self._entry, self._rows, classes="dialog")
        box.border_title, box.border_subtitle = "Metrics", "enter show  esc cancel"
        yield box

    def on_input_changed(self, event: Input.Changed) -> None:
        event.stop()
        self._rows.cursor = 0
        self._rows.reload()
        self._rows.refresh()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        chosen = next(iter(self._shown[self._rows.cursor :]), None)
        if chosen and chosen.place:
            self.answer(chosen.name)

    def action_move(self, rows: int) -> None:
        self._rows.action_move(rows)

    @property
    def _shown(self) -> list[Listed]:
        words = self._entry.value.lower().split()
        return [one for one in self._metrics if all(word in one.name.lower() for word in words)]

    def _lines(self, cells: int) -> list[Line]:
        rows = [
            [
                text(shortened(one.name, cells - 24)),
                text(number(one.series.last, 4)),
                muted(
                    f"page {one.place[0] + 1}" if one.place else "constant" if len(one.series) > 1 else "once"
                ),
            ]
            for one in self._shown
        ]
        heads = [muted("metric"), muted("latest"), muted("chart")] if rows else [muted("No such metric.")]
        return table([heads, *rows], cells, "lr", wrap_last=False)
