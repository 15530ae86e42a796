"""The dialogs that search a list of metrics: to jump to a chart, or to choose what runs are ranked by."""

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input

from gputui.analysis.compare import goals
from gputui.analysis.compare.goals import Goal
from gputui.analysis.verdict import Verdict
from gputui.report.panels.pages import ListedSeries
from gputui.report.text.lines import Line, muted, shortened, spread, table, text
from gputui.tui.screens.dialogs import Answer, Dialog, frame
from gputui.tui.widgets.rows import Rows
from gputui.units import number

RANK = Binding("k", "rank", "rank", tooltip="Rank by a metric")
NO_GOAL = Goal("")
"""The answer that ends the ranking."""


class SearchDialog(Dialog[Answer]):
    """Answers with one of the choices, which it finds by the words in their names."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)", show=False),
        Binding("down", "move(1)", show=False),
    ]

    def __init__(self, heading: str, key_hints: str, choices: dict[str, Answer]) -> None:
        super().__init__()
        self._choices = choices
        self._entry = Input(placeholder="type to search", compact=True)
        self._rows = Rows(self._lines)
        self._rows.can_focus = False
        self._frame = frame(heading, key_hints, self._entry, self._rows)

    def compose(self) -> ComposeResult:
        yield self._frame

    def on_input_changed(self, event: Input.Changed) -> None:
        event.stop()
        self._rows.cursor = 0
        self._rows.redraw()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        if (chosen := self._chosen) and self._can_choose(chosen):
            self.answer(chosen)

    def action_move(self, rows: int) -> None:
        self._rows.action_move(rows)

    @property
    def _words(self) -> list[str]:
        return self._entry.value.lower().split()

    @property
    def _shown(self) -> list[Answer]:
        return [
            choice
            for name, choice in self._choices.items()
            if all(word in name.lower() for word in self._words)
        ]

    @property
    def _chosen(self) -> Answer | None:
        return next(iter(self._shown[self._rows.cursor :]), None)

    def _can_choose(self, choice: Answer) -> bool:
        return True

    def _lines(self, cells: int) -> list[Line]:
        """The heading, then a row for each choice that is shown."""
        raise NotImplementedError


class MetricSearch(SearchDialog[ListedSeries]):
    def __init__(self, metrics: list[ListedSeries]) -> None:
        super().__init__("Metrics", "enter show  esc cancel", {metric.name: metric for metric in metrics})

    def _can_choose(self, choice: ListedSeries) -> bool:
        return choice.place is not None

    def _lines(self, cells: int) -> list[Line]:
        rows = []
        for name, series, place in self._shown:
            why_no_chart = "constant" if len(series) > 1 else "once"
            chart = f"page {place[0] + 1}" if place else why_no_chart
            rows.append([text(shortened(name, cells - 24)), text(number(series.last, 4)), muted(chart)])
        heads = [muted("metric"), muted("latest"), muted("chart")] if rows else [muted("No such metric.")]
        return table([heads, *rows], cells, "lr", wrap_last=False)


class GoalDialog(SearchDialog[Goal]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("tab", "flip", show=False, priority=True)]

    def __init__(self, verdicts: Sequence[Verdict], current: Goal | None) -> None:
        choices = {name: Goal(name, goals.high_seems_good(name)) for name in goals.names(verdicts)}
        if current:
            choices = {NO_GOAL.name: NO_GOAL} | choices | {current.name: current}
        super().__init__("Rank by", "enter rank  tab lowest/highest  esc cancel", choices)
        self._rows.cursor = list(choices).index(current.name) if current else 0

    def action_flip(self) -> None:
        if (chosen := self._chosen) and chosen != NO_GOAL:
            self._choices[chosen.name] = chosen._replace(highest=not chosen.highest)
            self._rows.redraw()

    @property
    def _shown(self) -> list[Goal]:
        """An exact match comes first."""
        return sorted(super()._shown, key=lambda goal: [goal.name.lower()] != self._words)

    def _lines(self, cells: int) -> list[Line]:
        rows = [
            muted("no ranking") if goal == NO_GOAL else spread(text(goal.name), muted(goal.direction), cells)
            for goal in self._shown
        ]
        return [spread(muted("metric" if rows else "No such metric."), muted("best is"), cells), *rows]
