"""The screen of a sweep or a fit: the running trial's charts, and the finished trials."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid, VerticalScroll

from gputui.analysis.metrics.measure import measure
from gputui.report.panels.pages import main_panels
from gputui.report.panels.panel import Panel, View
from gputui.report.text import marks
from gputui.report.text.lines import Line, fit_parts, muted, strong
from gputui.report.views import trials as report
from gputui.trials.fit import Fit
from gputui.trials.lifecycle import SequentialTrials
from gputui.trials.sweep import Sweep
from gputui.tui.keys import GENERAL, RUN, KeyFooter
from gputui.tui.screens.base import BaseScreen
from gputui.tui.screens.compare import CompareScreen
from gputui.tui.screens.dialogs import KILL
from gputui.tui.widgets.lines import Lines
from gputui.tui.widgets.panel import PanelView


class TrialsScreen(BaseScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s,escape", "stop", "stop", tooltip="Stop, and keep the finished trials", group=RUN),
        Binding("escape", "leave", "back", tooltip="Go back", group=GENERAL),
    ]

    def __init__(self, trials: SequentialTrials) -> None:
        super().__init__()
        self.trials = trials
        self._listed = 0
        self._list = VerticalScroll(Lines(self._finished), id="trials", classes="framed")
        self._charts = Grid(*(PanelView(partial(self._panel, slot)) for slot in range(2)), id="panels")

    def compose(self) -> ComposeResult:
        yield Lines(self._title, classes="bar")
        yield self._charts
        self._list.border_title = "Finished trials"
        yield self._list
        yield KeyFooter()

    def on_mount(self) -> None:
        self._timer = self.set_interval(0.3, self._tick)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return {"stop": not self.trials.done, "leave": self.trials.done}.get(action, True)

    def action_stop(self) -> None:
        self._ask_to_stop("Stop the trials?", "y")

    def intercept_quit(self) -> bool:
        if not self.trials.done:
            self._ask_to_stop("Trials are still going.", "s")
        return not self.trials.done

    def _ask_to_stop(self, question: str, key: str) -> None:
        answers = {key: "stop, and keep the finished ones", "k": KILL}
        self.gputui.ask(
            question, answers, lambda answer: self.trials.kill() if answer == "k" else self.trials.stop()
        )

    def _tick(self) -> None:
        trials = self.trials
        with self.gputui.showing_errors():
            trials.poll()
        self._charts.display = not trials.done
        self.redraw()
        if len(trials.finished) > self._listed:
            self._listed = len(trials.finished)
            self._list.scroll_end(animate=False)
        if trials.done and self.is_active:
            self._timer.stop()
            self.refresh_bindings()
            if isinstance(trials, Sweep) and trials.groups():
                self.app.switch_screen(CompareScreen(trials.groups(), trials.goal))

    def _title(self, cells: int) -> list[Line]:
        return [fit_parts([strong(self.trials.title, "accent"), *report.progress_parts(self.trials)], cells)]

    def _panel(self, slot: int) -> Panel | None:
        run = self.trials.current
        return main_panels(run)[slot](run, measure(run), View()) if run else None

    def _finished(self, cells: int) -> list[Line]:
        lines = report.finished(self.trials, cells) or [muted("None yet.")]
        if problem := report.warning(self.trials):
            lines += marks.warnings([problem], cells)
        if isinstance(self.trials, Fit) and self.trials.done:
            lines += [[], *report.fit_result(self.trials.result, cells)]
        return lines
