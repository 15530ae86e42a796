"""The dialogs that search a list of metrics: to jump to a chart, or to choose what runs are ranked by."""

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Input

from gputui.analysis.compare import goals
from gputui.analysis.compare.goals import Goal
from gputui.analysis.verdict import Verdict
from gputui.report.panels.pages import ListedSeries
from gputui.report.text.lines import Line, muted, shortened, spread, table, text
from gputui.tui.screens.dialogs import Answer, Dialog
from gputui.tui.widgets.rows import Rows
from gputui.units import number

RANK = Binding("k", "rank", "rank", tooltip="Rank by a metric")
NO_GOAL = Goal("")
"""The answer that ends the ranking."""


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
        box.border_title = self._heading
        box.border_subtitle = self._keys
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


class MetricSearch(SearchDialog[str]):
    """Answers with the name of a metric that has a chart."""

    def __init__(self, metrics: list[ListedSeries]) -> None:
        super().__init__("Metrics", "enter show  esc cancel")
        self._metrics = metrics

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        chosen = next(iter(self._shown[self._rows.cursor :]), None)
        if chosen and chosen.place:
            self.answer(chosen.name)

    @property
    def _shown(self) -> list[ListedSeries]:
        return [metric for metric in self._metrics if self._matches(metric.name)]

    def _lines(self, cells: int) -> list[Line]:
        rows = [
            [
                text(shortened(metric.name, cells - 24)),
                text(number(metric.series.last, 4)),
                muted(
                    f"page {metric.place[0] + 1}"
                    if metric.place
                    else "constant"
                    if len(metric.series) > 1
                    else "once"
                ),
            ]
            for metric in self._shown
        ]
        heads = [muted("metric"), muted("latest"), muted("chart")] if rows else [muted("No such metric.")]
        return table([heads, *rows], cells, "lr", wrap_last=False)


class GoalDialog(SearchDialog[Goal]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("tab", "flip", show=False, priority=True)]

    def __init__(self, verdicts: Sequence[Verdict], current: Goal | None) -> None:
        super().__init__("Rank by", "enter rank  tab lowest/highest  esc cancel")
        self._goals = {name: Goal(name, goals.high_seems_good(name)) for name in goals.names(verdicts)}
        if current:
            self._goals = {NO_GOAL.name: NO_GOAL} | self._goals | {current.name: current}
        self._rows.cursor = list(self._goals).index(current.name) if current else 0

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        if chosen := self._chosen:
            self.answer(chosen)

    def action_flip(self) -> None:
        if (chosen := self._chosen) and chosen != NO_GOAL:
            self._goals[chosen.name] = chosen._replace(highest=not chosen.highest)
            self._redraw()

    @property
    def _shown(self) -> list[Goal]:
        found = [goal for name, goal in self._goals.items() if self._matches(name)]
        # An exact match comes first.
        return sorted(found, key=lambda goal: [goal.name.lower()] != self._words)

    @property
    def _chosen(self) -> Goal | None:
        return next(iter(self._shown[self._rows.cursor :]), None)

    def _lines(self, cells: int) -> list[Line]:
        rows = [
            muted("no ranking") if goal == NO_GOAL else spread(text(goal.name), muted(goal.direction), cells)
            for goal in self._shown
        ]
        return [spread(muted("metric" if rows else "No such metric."), muted("best is"), cells), *rows]
