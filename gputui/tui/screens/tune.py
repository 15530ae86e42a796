"""The screen of `tune`: its trials while they run, and then the result."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, VerticalScroll

from gputui.report.panels import tuning as charts
from gputui.report.panels.panel import View
from gputui.report.text.lines import Line, fit, join, muted, strong, text, wrap
from gputui.report.views import tuning as report
from gputui.report.views import tuning_trials
from gputui.report.views import verdict as verdict_parts
from gputui.trials.tune.tuner import Tuner
from gputui.tui.keys import CHARTS, GENERAL, RUN, KeyFooter, grouped
from gputui.tui.screens.base import BaseScreen
from gputui.tui.widgets.lines import Lines
from gputui.tui.widgets.panel import PanelView

_POLL_S, _REDRAW_S = 0.1, 0.5


class TuneScreen(BaseScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        *grouped(
            RUN,
            Binding("r", "start", "run it", tooltip="Start the real run, with the speed-ups that were kept"),
            Binding(
                "c", "copy", "copy code", tooltip="Copy the lines that do the same from inside the script"
            ),
            Binding("s,escape", "stop", "stop", tooltip="Stop, and show the best so far"),
        ),
        Binding("l", "flip_log", "log", tooltip="Draw the losses on a log scale, or back", group=CHARTS),
        Binding("escape", "leave", "back", tooltip="Go back", group=GENERAL),
    ]

    def __init__(self, tuner: Tuner) -> None:
        super().__init__()
        self.tuner = tuner
        self._is_log = False
        self._proved = tuner.search.proved
        self._drawn = self._draw_losses()

    def compose(self) -> ComposeResult:
        yield Lines(self._title, classes="bar")
        curves = PanelView(lambda: self._drawn.panel)
        curves.id = "curves"
        if self.tuner.done:
            yield from self._compose_the_result(curves)
        else:
            yield Lines(self._so_far, id="so-far")
            yield curves
            with VerticalScroll(Lines(self._sets), id="sets", classes="framed") as box:
                box.border_title = "Trials"
        yield KeyFooter()

    def _compose_the_result(self, curves: PanelView) -> ComposeResult:
        result, failed = self.tuner.result, self.tuner.failed_baseline
        with VerticalScroll(id="sheet"):
            yield Lines(self._outcome, id="outcome")
            if result.failure and failed and verdict_parts.stack(failed, 80):
                yield Lines(lambda cells: verdict_parts.stack(failed, cells), "Stack", classes="framed")
            if result.baseline_step_ms is None:
                return
            with Container(id="found"):
                yield Lines(lambda cells: report.tried_table(result, cells), "Speed-ups", classes="framed")
                yield curves
            if (limit := result.limit) and report.what_is_left(limit, 80):
                yield Lines(lambda cells: report.what_is_left(limit, cells), "What is left", classes="framed")
            if result.code:
                yield Lines(self._code, "Or put these lines at the top of the script", classes="framed")
            yield Lines(self._sets, "Trials", classes="framed")

    def on_mount(self) -> None:
        if not self.tuner.done:
            self._ticks = [
                self.set_interval(_POLL_S, self._poll),
                self.set_interval(_REDRAW_S, self._redraw),
            ]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        done = self.tuner.done
        if action in ("start", "copy"):
            return (done or action == "copy") and bool(self.tuner.result.speedups)
        return {"stop": not done, "leave": done}.get(action, True)

    def action_stop(self) -> None:
        self._ask_to_stop("Stop tuning?", "y")

    def intercept_quit(self) -> bool:
        if not self.tuner.done:
            self._ask_to_stop("It is still tuning.", "s")
        return not self.tuner.done

    def _ask_to_stop(self, question: str, key: str) -> None:
        self.gputui.ask(question, {key: "stop, and show the best so far"}, lambda _: self.tuner.stop())

    def action_start(self) -> None:
        self.gputui.start_run(self.tuner.tuned_config, self.tuner.options)

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(self.tuner.result.code + "\n")
        self.notify("Copied, if this terminal allows it.")

    def action_flip_log(self) -> None:
        self._is_log = not self._is_log
        self._redraw()

    async def _poll(self) -> None:
        with self.gputui.showing_errors():
            self.tuner.poll()
        if self.tuner.done:
            self._drawn = self._draw_losses()
            self.refresh(recompose=True)
            self.call_after_refresh(self._show_the_result)
            for timer in self._ticks:
                timer.pause()

    def _show_the_result(self) -> None:
        self.refresh_bindings()
        self.focus_next()

    def _redraw(self) -> None:
        self._drawn = self._draw_losses()
        self.redraw()
        if (proved := self.tuner.search.proved) is not self._proved:
            self._proved = proved
            self.refresh_bindings()

    def _draw_losses(self) -> charts.DrawnLosses:
        return charts.losses(self.tuner, View(smooth=True, log=self._is_log))

    def _title(self, cells: int) -> list[Line]:
        name = strong(self.tuner.options.name or self.tuner.config.title, "accent")
        return [
            fit(
                join([strong(self.tuner.title), fit(name, cells // 4), tuning_trials.progress(self.tuner)]),
                cells,
            )
        ]

    def _so_far(self, cells: int) -> list[Line]:
        result = self.tuner.result
        return [[], *report.so_far(result, cells), []] if result.confirmed else []

    def _sets(self, cells: int) -> list[Line]:
        return tuning_trials.sets_table(self.tuner, self._drawn.keys, cells)

    def _outcome(self, cells: int) -> list[Line]:
        result = self.tuner.result
        lines = report.headline(result, cells)
        if result.command:
            offer = muted("starts ") + text(result.command)
            lines += [[], *report.costs(result, cells, [strong("r", "accent"), offer])]
        return lines

    def _code(self, cells: int) -> list[Line]:
        return [part for line in report.code(self.tuner.result) for part in wrap(line, cells)]
