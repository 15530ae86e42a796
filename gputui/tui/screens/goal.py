"""Choosing the metric to rank runs by."""

from collections.abc import Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widgets import Input

from gputui.analysis.compare import goals
from gputui.analysis.compare.goals import Goal
from gputui.analysis.verdict import Verdict
from gputui.report.text.lines import Line, muted, spread, text
from gputui.tui.screens.searchable import SearchDialog

RANK = Binding("k", "rank", "rank", tooltip="Rank by a metric")
NO_GOAL = Goal("")
"""The answer that ends the ranking."""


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
