"""The live screen: a run's charts, as it goes and afterwards."""

import time
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import VerticalScroll
from textual.timer import Timer

from gputui.analysis.profiling import why_cannot_profile
from gputui.errors import UsageError
from gputui.events import Notice
from gputui.protocol.requests import LIVE_PROFILE_KINDS, ProfileKind
from gputui.report.panels.pages import MOST_PER_PAGE, ListedSeries, listing
from gputui.report.panels.panel import View
from gputui.report.text.lines import Line, fit, join, muted, spread, strong, width
from gputui.report.views import ranks, status
from gputui.report.views import verdict as parts
from gputui.runs.folder import DEFAULT_GRACE_S
from gputui.runs.run import Run
from gputui.tui.keys import KeyFooter
from gputui.tui.screens.base import BaseScreen
from gputui.tui.screens.dialogs import KILL, TextDialog
from gputui.tui.screens.live_keys import LIVE_KEYS
from gputui.tui.screens.metric_dialogs import MetricSearch
from gputui.tui.screens.profile import ProfileScreen
from gputui.tui.screens.verdict import VerdictScreen
from gputui.tui.widgets.charts import Charts
from gputui.tui.widgets.lines import Lines
from gputui.tui.widgets.output import OutputPane, StdinInput

_FASTEST_S = 0.25
_CPU_SHARE = 0.04
"""Redraws slow down until they take no more than this share of a core."""
_SLOWEST_S = 1.5
_END_POLL_S = 0.1


class LiveScreen(BaseScreen):
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = LIVE_KEYS

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        self.verdict = run.verdict()
        self.view = View()
        self._verdict_due = True
        self._cpu_s = time.process_time()
        self._next_tick: Timer | None = None
        self._charts = Charts(run, lambda make: make(self.run, self.verdict.metrics, self.view))
        self._output = OutputPane(run.folder.output_path())
        self._typed = StdinInput(run.folder, self._output.echo)
        self._ranks = VerticalScroll(
            Lines(partial(ranks.rows, run)), id="ranks", classes="framed", can_focus=False
        )
        self._ranks_wanted = True
        self._answers_seen = len(run.profile_answers)
        self._profile_wanted = False

    def compose(self) -> ComposeResult:
        yield Lines(lambda cells: [status.header(self.run, self.verdict, cells)], classes="bar")
        yield self._charts
        yield self._ranks
        self._output.display = False
        yield self._output
        yield self._typed
        yield Lines(self._notices, id="notices")
        yield Lines(self._bottom_line, id="checks")
        yield KeyFooter()

    def on_mount(self) -> None:
        self._arrange()
        self._end_poll = self.set_interval(_END_POLL_S, self._notice_the_end)
        self._tick()

    def on_resize(self, event: events.Resize) -> None:
        self.call_after_refresh(self.redraw)

    def redraw(self) -> None:
        self._arrange()
        super().redraw()

    def on_screen_resume(self) -> None:
        self.redraw()
        self._show_verdict_if_due()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        applies = {
            "stop": self.run.live,
            "kill": self.run.live and self.run.is_stopping and not self.run.traits.is_attached,
            "type": self.run.live and self.run.traits.has_own_exit_code and not self._typed.display,
            "search": not self._typed.display,
            "detach": self.run.live,
            "verdict": not self.run.live,
            "scroll_output": self._output.display or self._ranks.display,
            "findings": bool(self.verdict.findings),
            "profile": self.run.traits.runs_here,
            "ranks": ranks.count_rows(self.run) > 0,
        }
        return applies.get(action, True)

    def action_stop(self) -> None:
        if self.run.traits.is_attached:
            self._ask_to_stop("Stop watching", {"y": "stop watching; the process goes on"})
        elif self.run.is_stopping:
            self.action_kill()
        elif self.run.traits.has_own_exit_code:
            self._ask_to_stop("Stop", {"y": f"stop it, and give it {DEFAULT_GRACE_S:g} s to save", "k": KILL})
        else:
            self._ask_to_stop("Stop", {"y": "stop it, and keep its steps"})

    def action_kill(self) -> None:
        self._ask_to_stop("Kill", {"k": KILL})

    def action_type(self) -> None:
        if not self.run.meta.takes_typing:
            self.notify("Only a command that was started in the app can be typed to.")
            return
        if not self._output.display:
            self.action_output()
        self._typed.open()

    def action_detach(self) -> None:
        self.app.exit()

    def action_verdict(self) -> None:
        self.app.push_screen(VerdictScreen(self.run, self.verdict), self._after_verdict)

    def action_profile(self, kind: ProfileKind) -> None:
        if kind in self.run.lead.profiles:
            self.app.push_screen(ProfileScreen(self.run, kind), self._ask_for_profile)
        else:
            self._ask_for_profile(kind)

    def action_findings(self) -> None:
        self.app.push_screen(TextDialog("Findings", partial(parts.findings, self.verdict)))

    def action_zoom(self, slot: int) -> None:
        self._charts.zoom(slot)
        self.redraw()

    def action_turn_page(self, by: int) -> None:
        self._charts.turn(by)
        self.redraw()

    def action_search(self) -> None:
        def show(metric: ListedSeries) -> None:
            self._charts.show(metric.name)
            self.redraw()

        self.gputui.open_dialog(MetricSearch(listing(self.run)), show)

    def action_cursor(self, moves: int) -> None:
        """Moves the cursor. One move is a step, or a column of the chart once that holds several."""
        if steps := self.run.lead.steps:
            stride = max(1, self.run.steps_made // self._charts.widest)
            step = steps if self.view.cursor is None else self.view.cursor + moves * stride
            self._set_view(cursor=min(max(step, self.run.steps_before + 1), steps))

    def action_toggle_view(self, name: str) -> None:
        self._set_view(**{name: not getattr(self.view, name)})

    def action_output(self) -> None:
        self._output.display = not self._output.display
        self._output.poll()
        self.redraw()
        self.refresh_bindings()

    def action_scroll_output(self, rows: int) -> None:
        (self._output if self._output.display else self._ranks).scroll_relative(y=rows, animate=False)

    def action_ranks(self) -> None:
        self._ranks_wanted = not self._ranks_wanted
        self.redraw()

    def action_back(self) -> None:
        if self.view.cursor is not None:
            self._set_view(cursor=None)
        elif self._charts.zoomed is not None:
            self.action_zoom(self._charts.zoomed)
        else:
            self.action_leave()

    def _notice_the_end(self) -> None:
        """Redraws can be far apart, and the verdict does not wait for the next one."""
        if self._next_tick and not self.run.folder.is_live():
            self._next_tick.stop()
            self._tick()

    def _tick(self) -> None:
        was_live, was_stopping = self.run.live, self.run.is_stopping
        if self.run.refresh():
            self.verdict = self.run.verdict()
            self._show_profile_if_due()
        if self.is_current:
            self.redraw()
            self._output.poll()
        if self.run.live:
            cpu_s = self._cpu_s
            self._cpu_s = time.process_time()
            delay_s = min(max((self._cpu_s - cpu_s) / _CPU_SHARE, _FASTEST_S), _SLOWEST_S)
            self._next_tick = self.set_timer(delay_s, self._tick)
        else:
            self._end_poll.pause()
            if was_live:
                self._typed.action_close()
        if (was_live, was_stopping) != (self.run.live, self.run.is_stopping):
            self.refresh_bindings()
        self._show_verdict_if_due()

    def _ask_to_stop(self, verb: str, answers: dict[str, str]) -> None:
        def stop(answer: str) -> None:
            self.gputui.stop_run(self.run.folder, 0 if answer == "k" else DEFAULT_GRACE_S)

        self.gputui.ask(f"{verb} {self.run.meta.name}?", answers, stop)

    def _ask_for_profile(self, kind: str | None) -> None:
        if kind not in LIVE_PROFILE_KINDS:  # The profile screen was left without asking for another.
            return
        with self.gputui.showing_errors():
            if problem := why_cannot_profile(self.run):
                raise UsageError(problem)
            if not self._profile_wanted:
                self.run.folder.request_profile(kind)
            self._profile_wanted = True
            self.notify("Profiling the next steps…", timeout=3)

    def _show_profile_if_due(self) -> None:
        for answer in self.run.profile_answers[self._answers_seen :]:
            if isinstance(answer, Notice):
                self.gputui.show_error(answer.text)
            elif answer.kind in ("torch", "python") and self._profile_wanted and self.is_active:
                self.app.clear_notifications()
                self.app.push_screen(ProfileScreen(self.run, answer.kind), self._ask_for_profile)
            self._answers_seen += 1
            self._profile_wanted = False

    def _show_verdict_if_due(self) -> None:
        if self._verdict_due and not self.run.live and self.is_active:
            self._verdict_due = False
            if self.run.traits.has_worker:  # It may be run again.
                self.gputui.warm_up()
            self.action_verdict()

    def _after_verdict(self, destination: str | None) -> None:
        if destination is None:
            self.action_leave()
        elif destination == "output" and not self._output.display:
            self.action_output()

    def _set_view(self, **changes: Any) -> None:
        self.view = replace(self.view, **changes)
        self.redraw()

    def _arrange(self) -> None:
        """Shows as many panels as the page has and the screen holds."""
        run = self.run
        rows, title = ranks.count_rows(run), ranks.title(run, self.verdict.metrics.slowest_rank)
        self._ranks.display = rows > 0 and self._ranks_wanted and self._charts.zoomed is None
        if self._ranks.border_title != title:
            self._ranks.border_title = title
        hint = "i type a line" if run.live and run.meta.takes_typing and not self._typed.display else None
        if self._output.border_subtitle != hint:
            self._output.border_subtitle = hint
        below = rows + 3 if self._ranks.display else 0
        if self._output.display:
            below += self.size.height // 3
        # Two rows of charts need some height. The table of ranks has the GPUs' readings too.
        self._charts.lay_out(2 if self.size.height - below < 17 and below else MOST_PER_PAGE)

    def _notices(self, cells: int) -> list[Line]:
        """The findings and notices. On a short screen, notices give way to the charts once steps come."""
        tall, more = self.has_class("-tall"), strong("f", "accent") + muted(" more")
        found = [
            spread(parts.finding_line(finding), more, cells)
            for finding in self.verdict.findings[: 3 if tall else 1]
        ]
        return found + (parts.notices(self.verdict, cells) if tall or not self.run.lead.steps else [])

    def _bottom_line(self, cells: int) -> list[Line]:
        if self.run.live and self.run.is_stopping:
            return [status.stop_line(self.run, cells)]
        if self.run.live and (prompt := self._typed.unanswered_prompt()):
            return [status.prompt_line(prompt, cells)]
        if self.view.cursor is None:
            return [self._checks_and_page(cells)]
        where = strong(f"┊ step {self.view.cursor:,}", "accent")
        return [fit(join([where, muted("← → move   shift moves far   esc back to the latest")]), cells)]

    def _checks_and_page(self, cells: int) -> Line:
        charts = self._charts
        place = (
            muted(f"page {charts.page + 1}/{charts.page_count}  ") + strong("/", "accent") + muted(" find")
        )
        if not charts.page:
            return status.check_strip(self.verdict.checks, cells)
        return spread(status.check_strip(self.verdict.checks, cells - width(place) - 1), place, cells)
