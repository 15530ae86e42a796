"""Choosing the metric to rank runs by."""

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Input

from gputui.analysis import goals
from gputui.analysis.goals import Goal
from gputui.analysis.verdict import Verdict
from gputui.report.text.lines import Line, muted, spread, text
from gputui.tui.screens.dialogs import Dialog
from gputui.tui.widgets.rows import Rows

RANK = Binding("k", "rank", "rank", tooltip="Rank by a metric")
NO_GOAL = Goal("")
"""The answer that ends the ranking."""


class GoalDialog(Dialog[Goal]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "cancel", "cancel"),
        Binding("up", "move(-1)", show=False),
        Binding("down", "move(1)", show=False),
        Binding("tab", "flip", show=False, priority=True),
    ]

    def __init__(self, verdicts: Sequence[Verdict], current: Goal | None) -> None:
        super().__init__()
        self._goals = {name: Goal(name, goals.high_seems_good(name)) for name in goals.names(verdicts)}
        if current:
            self._goals = {NO_GOAL.name: NO_GOAL} | self._goals | {current.name: current}
        self._entry = Input(placeholder="type to search", compact=True)
        self._rows = Rows(self._lines)
        self._rows.can_focus = False
        self._rows.cursor = list(self._goals).index(current.name) if current else 0

    def compose(self) -> ComposeResult:
        box = Vertical(self._entry, self._rows, classes="dialog")
        box.border_title, box.border_subtitle = "Rank by", "enter rank  tab lowest/highest  esc cancel"
        yield box

    def on_input_changed(self, event: Input.Changed) -> None:
        event.stop()
        self._rows.cursor = 0
        self._redraw()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        if chosen := self._chosen:
            self.answer(chosen)

    def action_move(self, rows: int) -> None:
        self._rows.action_move(rows)

    def action_flip(self) -> None:
        if (chosen := self._chosen) and chosen != NO_GOAL:
            self._goals[chosen.name] = chosen._replace(highest=not chosen.highest)
            self._redraw()

    @property
    def _shown(self) -> list[Goal]:
        words = self._entry.value.lower().split()
        found = [goal for name, goal in self._goals.items() if all(word in name.lower() for word in words)]
        return sorted(found, key=lambda goal: [goal.name.lower()] != words)  # An exact match comes first.

    @property
    def _chosen(self) -> Goal | None:
        return next(iter(self._shown[self._rows.cursor :]), None)

    def _redraw(self) -> None:
        self._rows.reload()
        self._rows.refresh()

    def _lines(self, cells: int) -> list[Line]:
        rows = [
            muted("no ranking") if goal == NO_GOAL else spread(text(goal.name), muted(goal.direction), cells)
            for goal in self._shown
        ]
        return [spread(muted("metric" if rows else "No such metric."), muted("best is"), cells), *rows]
