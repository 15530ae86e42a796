"""The screen that compares runs: overlaid charts, and a table of figures."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid, VerticalScroll

from gputui.analysis.compare.comparison import Group, compare, verdicts_of
from gputui.analysis.compare.goals import Goal
from gputui.analysis.compare.same_work import code_differences
from gputui.report.panels.overlays import overlays
from gputui.report.panels.panel import Panel, View
from gputui.report.text import marks
from gputui.report.text.lines import Line, fit_parts, muted, strong, text
from gputui.report.views import comparison as report
from gputui.report.views import profile
from gputui.runs.groups import typical_runs
from gputui.trials.sweep import Sweep, meta_of, repeats_of
from gputui.tui.keys import CHARTS, COMPARISON, GENERAL, KeyFooter, grouped
from gputui.tui.screens.base import BaseScreen
from gputui.tui.screens.dialogs import TextDialog
from gputui.tui.screens.metric_dialogs import NO_GOAL, RANK, GoalDialog
from gputui.tui.widgets.lines import Lines
from gputui.tui.widgets.panel import PanelView

REPEATS = 5


class CompareScreen(BaseScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        *grouped(
            COMPARISON,
            RANK,
            Binding("b", "baseline", "baseline", tooltip="Make the next one the baseline"),
            Binding("r", "repeat", "repeat", tooltip=f"Run each {REPEATS} times in turns, for error bars"),
            Binding("p", "operators", "operators", tooltip="Compare the profiles, operator by operator"),
        ),
        *grouped(
            CHARTS,
            Binding("n", "next_charts", "more", tooltip="The other two charts"),
            Binding("x", "axis", "step/time", tooltip="Chart by step or by time"),
            Binding("1", "zoom(0)", "zoom", key_display="1-4", tooltip="Zoom to a panel, or back"),
            *(Binding(str(index + 1), f"zoom({index})", show=False) for index in range(1, 4)),
            Binding("l", "toggle_view('log')", "log", tooltip="Log scale"),
            Binding("m", "toggle_view('smooth')", "smooth", tooltip="Smooth the curves"),
        ),
        Binding("escape", "back", "back", tooltip="Drop the zoom, then go back", group=GENERAL),
    ]

    def __init__(self, groups: list[Group], by: Goal | None = None) -> None:
        super().__init__()
        self._groups = groups
        self._runs = typical_runs(groups)
        self._by = by
        self.comparison = compare(groups, runs=self._runs, by=by)
        self._charted = self.comparison.ranking.goal if self.comparison.ranking else None
        self._view = View()
        self._by_time = False
        self._page = 0
        self._zoomed: int | None = None
        self._charts: list[Panel] = []
        self._panels = [PanelView(partial(self._panel, slot), str(slot + 1)) for slot in range(4)]
        self._grid = Grid(*self._panels, id="panels")

    def compose(self) -> ComposeResult:
        yield Lines(self._title, classes="bar")
        yield self._grid
        with VerticalScroll(id="table", classes="framed"):
            yield Lines(self._table)
        yield KeyFooter()

    def on_resize(self, event: events.Resize) -> None:
        self.call_after_refresh(self.redraw)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        applies = {
            "next_charts": not self.has_class("-tall"),
            "operators": len(profile.torch_profiles(self._runs)) > 1,
        }
        return applies.get(action, True)

    def redraw(self) -> None:
        self._charts = overlays(self._runs, self._view, by_time=self._by_time, goal=self._charted)
        for slot, panel in enumerate(self._panels):
            in_view = self.has_class("-tall") or slot // 2 == self._page
            panel.display = in_view if self._zoomed is None else slot == self._zoomed
        self._grid.set_class(self._zoomed is not None, "-zoomed")
        self.refresh_bindings()
        super().redraw()

    def action_baseline(self) -> None:
        following = (self.comparison.baseline + 1) % len(self._groups)
        self.comparison = compare(self._groups, following, self._runs, self._by)
        self.redraw()

    def action_rank(self) -> None:
        self.gputui.open_dialog(GoalDialog(verdicts_of(self._groups), self._charted), self._rank)

    def action_repeat(self) -> None:
        with self.gputui.showing_errors():
            metas = [meta_of(group) for group in self._groups]
            self.gputui.run_trials(Sweep(repeats_of(self._groups), REPEATS, self._by), metas)

    def action_operators(self) -> None:
        labels = [group.label for group in self._groups]
        source = partial(
            profile.compared, profile.torch_profiles(self._runs), labels, self.comparison.baseline
        )
        self.app.push_screen(TextDialog("By operator", source).add_class("-broad"))

    def action_axis(self) -> None:
        self._by_time = not self._by_time
        self.redraw()

    def action_next_charts(self) -> None:
        self._page = 1 - self._page
        self._zoomed = None
        self.redraw()

    def action_zoom(self, slot: int) -> None:
        self._zoomed = None if slot == self._zoomed else slot
        self.redraw()

    def action_toggle_view(self, name: str) -> None:
        self._view = replace(self._view, **{name: not getattr(self._view, name)})
        self.redraw()

    def action_back(self) -> None:
        if self._zoomed is None:
            self.action_leave()
        else:
            self.action_zoom(self._zoomed)

    def _rank(self, goal: Goal) -> None:
        self._by = self._charted = None if goal == NO_GOAL else goal
        self.comparison = compare(self._groups, self.comparison.baseline, self._runs, self._by)
        self._page = 0
        self._zoomed = None
        self.redraw()

    def _panel(self, slot: int) -> Panel | None:
        return self._charts[slot] if self._charts else None

    def _title(self, cells: int) -> list[Line]:
        ranking = self.comparison.ranking
        parts = [
            strong("Compare", "accent"),
            muted("against ") + text(self._groups[self.comparison.baseline].label),
            muted(f"by {'time' if self._by_time else 'step'}"),
            text("the code differs", "warn") if code_differences(verdicts_of(self._groups)) else [],
            muted(f"{ranking.goal.direction} {ranking.goal.name} is best") if ranking else [],
            muted(f"speed is by {report.speed_measure(self.comparison)}"),
        ]
        return [fit_parts(parts, cells)]

    def _table(self, cells: int) -> list[Line]:
        comparison = self.comparison
        lines = [*report.figures(comparison, cells, self._view), [], *report.differences(comparison, cells)]
        lines += marks.warnings(comparison.all_notes, cells)
        if comparison.lacks_an_error_bar:
            lines.append(strong("r", "accent") + muted(f" runs each {REPEATS} times, for error bars."))
        return lines
