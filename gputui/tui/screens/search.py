"""Finding one of a run's metrics by its name."""

from textual.widgets import Input

from gputui.report.panels.pages import Listed
from gputui.report.text.lines import Line, muted, shortened, table, text
from gputui.tui.screens.searchable import SearchDialog
from gputui.units import number


class MetricSearch(SearchDialog[str]):
    """Answers with the name of a metric that has a chart."""

    def __init__(self, metrics: list[Listed]) -> None:
        super().__init__("Metrics", "enter show  esc cancel")
        self._metrics = metrics

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        chosen = next(iter(self._shown[self._rows.cursor :]), None)
        if chosen and chosen.place:
            self.answer(chosen.name)

    @property
    def _shown(self) -> list[Listed]:
        return [one for one in self._metrics if self._matches(one.name)]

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
