"""The verdict screen."""

import asyncio
from functools import partial
from itertools import zip_longest
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, VerticalScroll

from gputui.analysis.metrics import speedups
from gputui.analysis.profiling import explaining_profile
from gputui.analysis.verdict import Verdict
from gputui.interpreter import python_module
from gputui.protocol.speedups import AUTO
from gputui.report.export.formats import FORMATS, Tracker
from gputui.report.panels.panel import View
from gputui.report.text import marks
from gputui.report.text.lines import (
    Line,
    hanging,
    muted,
    pad,
    spread,
    strong,
    table,
    text,
    width,
    wrap,
)
from gputui.report.text.marks import banner
from gputui.report.views import memory, ranks, source, status, time_bar
from gputui.report.views import verdict as parts
from gputui.report.views.speedups import gain
from gputui.runs import store
from gputui.runs.run import Run
from gputui.trials.sweep import Sweep, with_and_without
from gputui.tui.keys import GENERAL, LOOK, RUN, KeyFooter, grouped
from gputui.tui.screens.base import BaseScreen
from gputui.tui.screens.dialogs import TextDialog
from gputui.tui.screens.profile import ProfileScreen
from gputui.tui.widgets.chart_and_figures import ChartAndFigures
from gputui.tui.widgets.lines import Lines
from gputui.tui.widgets.panel import RunCharts

_REPEATS = 3
_FINDS = {"nan": "where the first NaN arises", "memory": "the modules and lines that hold the VRAM"}


class VerdictScreen(BaseScreen):
    """Shows a verdict.

    It answers "charts" or "output" to go to the live screen, or None to go further back.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        *grouped(
            RUN,
            Binding("a", "try_remedy", "try it", tooltip="Try a finding's remedy, as an A/B sweep"),
            Binding("f", "faster", "faster", tooltip="Run it again with --speedups auto"),
            Binding("a", "tune", "tune", tooltip="Find what makes this command faster, and prove it"),
            Binding("w", "explain", "why", tooltip="Run it again with the profile that finds the cause"),
            Binding("r", "again", "again", tooltip="Run it again with the same settings"),
        ),
        *grouped(
            LOOK,
            Binding("p", "profile", "profile", tooltip="See the profile"),
            Binding("v", "leave('charts')", "charts", tooltip="See the charts"),
            Binding("o", "leave('output')", "output", tooltip="See the workload's output"),
            Binding("c", "compare", "compare", tooltip="Compare with the previous run of this preset"),
            Binding("x", "export", "export", tooltip="Export the run to a file"),
            Binding("enter", "details", show=False, tooltip="See every check in full, and the versions"),
        ),
        Binding("escape", "leave", "back", tooltip="Go back", group=GENERAL),
    ]

    def __init__(self, run: Run, verdict: Verdict) -> None:
        super().__init__()
        self.run = run
        self.verdict = verdict
        self._explaining_profile = explaining_profile(run, verdict)

    def compose(self) -> ComposeResult:
        verdict = self.verdict
        yield Lines(self._title, classes="bar")
        with VerticalScroll(id="sheet"):
            is_crowded = bool(verdict.findings or verdict.cause or verdict.notices)
            yield Lines(self._headline, id="headline").set_class(is_crowded, "-crowded")
            if self._advice(80):
                yield Lines(self._advice, id="advice")
            held = partial(memory.details, verdict, view=View())
            if held(80):
                yield Lines(held, memory.title(verdict), classes="framed")
            if parts.stack(verdict, 80):
                yield Lines(partial(parts.stack, verdict), "Stack", classes="framed")
            if verdict.findings:
                yield Lines(self._findings, "Findings", id="findings", classes="framed")
            if self.run.traits.reads_card_health and self.run.world_size > 1:
                yield Lines(partial(ranks.rows, self.run), ranks.title(self.run, None), classes="framed")
            # The styles show either the brief parts or, on a tall screen, the facts and the recap.
            yield from self._brief_parts()
            with Container(id="facts"):
                yield Lines(partial(parts.check_rows, verdict.checks), "Checks", id="made", classes="framed")
                yield Lines(self._figures, "Figures", id="figures", classes="framed")
            yield Lines(self._notices, id="notices")
            yield Lines(self._time_bar, id="time")
            if source.summary(verdict, 80):
                yield Lines(partial(source.summary, verdict, whole_command=False), id="source")
            yield RunCharts(4, self.run)
        yield KeyFooter()

    def _brief_parts(self) -> ComposeResult:
        """The chart and the figures come first, unless a check has failed."""
        verdict = self.verdict
        checks = Lines(partial(parts.brief_checks, verdict), "Checks", id="brief", classes="framed")
        checks.border_subtitle = "enter details"
        summary = [ChartAndFigures(self.run, verdict)] if verdict.figures or self.run.lead.steps else []
        failed = any(check.status == "fail" for check in verdict.checks)
        yield from [checks, *summary] if failed else [*summary, checks]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        applies = {
            "try_remedy": self._remedy is not None,
            "again": not self.run.traits.is_attached,
            "faster": speedups.can_take_auto(self.run),
            "tune": speedups.can_be_sped_up(self.run),
            "explain": self._explaining_profile is not None,
            "profile": bool({"torch", "python"} & self.run.lead.profiles.keys()),
        }
        return applies.get(action, True)

    def action_try_remedy(self) -> None:
        with self.gputui.showing_errors():
            variants = with_and_without(self.run.meta, self.run.config, self._remedy or {})
            self.gputui.run_trials(Sweep(variants, _REPEATS), [self.run.meta])

    def action_details(self) -> None:
        self.app.push_screen(TextDialog("Checks", partial(parts.details, self.verdict)).add_class("-broad"))

    def action_faster(self) -> None:
        self.gputui.run_faster(self.run.meta)

    def action_tune(self) -> None:
        self.gputui.tune(self.run.meta)

    def action_explain(self) -> None:
        self.gputui.run_again(self.run.meta, profile=self._explaining_profile)

    def action_profile(self) -> None:
        self.app.push_screen(ProfileScreen(self.run))

    def action_again(self) -> None:
        self.gputui.run_again(self.run.meta)

    def action_compare(self) -> None:
        if earlier := store.previous(self.run.meta):
            self.gputui.compare([earlier, self.run.folder], singly=True)
        else:
            self.notify(f"There is no earlier run of {self.run.meta.config.title}.", markup=False)

    def action_export(self) -> None:
        kinds = {export.key: kind for kind, export in FORMATS.items()}
        self.gputui.ask("Export into the working folder, as", kinds, lambda key: self._export(kinds[key]))

    def _export(self, kind: str) -> None:
        chosen = FORMATS[kind]
        if isinstance(chosen, Tracker):
            self.notify(f"Exporting to {kind}…")
            self.run_worker(self._send(kind))
            return
        path = Path(f"gputui-{self.run.folder.path.name}{chosen.suffix}").absolute()
        try:
            with path.open("w", encoding="utf-8") as file:
                chosen.write(self.run, self.verdict, file)
        except OSError as error:
            self.gputui.show_error(f"Cannot write {path}: {error.strerror}.")
        else:
            self.notify(f"Wrote {path}", markup=False)

    async def _send(self, kind: str) -> None:
        """Exports in a process of its own, as these libraries are large and write to the terminal."""
        target = f"gputui-{self.run.folder.path.name}-{kind}"
        command = [*python_module("gputui"), "export", str(self.run.folder.path), "--to", kind, "-o", target]
        process = await asyncio.create_subprocess_exec(*command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE)
        output, errors = (data.decode(errors="replace").strip() for data in await process.communicate())
        if process.returncode:
            self.gputui.show_error(errors.rpartition("\n")[2].removeprefix("gputui: "))
        else:
            self.notify(output, markup=False, timeout=10)

    @property
    def _remedy(self) -> dict[str, str] | None:
        """The settings of a preset that a finding asks for."""
        remedies = (finding.remedy for finding in self.verdict.findings if finding.remedy)
        return None if self.run.config.command else next(remedies, None)

    def _advice(self, cells: int) -> list[Line]:
        lines = parts.advice(self.verdict, cells)
        if kind := self._explaining_profile:
            offer = muted(f"runs it again with --profile {kind}, to find {_FINDS[kind]}.")
            lines += hanging(strong("w     ", "accent"), offer, cells)
        return lines

    def _notices(self, cells: int) -> list[Line]:
        """The failures of --notify are no part of the verdict, which is what that command was given."""
        return parts.notices(self.verdict, cells) + marks.warnings(self.run.folder.notify_failures(), cells)

    def _findings(self, cells: int) -> list[Line]:
        lines = parts.findings(self.verdict, cells)
        if remedy := self._remedy:
            settings = " ".join(f"{key}={value}" for key, value in remedy.items())
            offer = muted(f"runs it {_REPEATS} times with and without {settings}, and shows the gain.")
            lines += hanging(strong("  a     ", "accent"), offer, cells)
        elif speedups.can_be_sped_up(self.run):
            lines += self._speedup_offers(cells)
        return lines

    def _speedup_offers(self, cells: int) -> list[Line]:
        remedies = {finding.remedy.get("speedups") for finding in self.verdict.findings if finding.remedy}
        lines: list[Line] = []
        if AUTO in remedies:
            lines += hanging(
                strong("  f     ", "accent"), muted(f"runs it again with --speedups {AUTO}."), cells
            )
        if remedies - {AUTO}:
            offer = muted("tunes it: tries this and the other speed-ups, and proves what they gain.")
            lines += hanging(strong("  a     ", "accent"), offer, cells)
        return lines

    def _title(self, cells: int) -> list[Line]:
        mark = marks.status_mark(self.verdict.status)
        title = strong("Verdict  ")
        spare = cells - width(title) - width(mark) - 2
        identity = status.short_identity(self.run, self.verdict, spare, muted(self.verdict.id))
        return [spread(title + identity, mark, cells)]

    def _headline(self, cells: int) -> list[Line]:
        letters = banner(self.verdict.status)
        indent = width(letters[0]) + 3
        lines = wrap(strong(self.verdict.headline), cells - indent)
        if gained := gain(self.verdict):
            lines += wrap(gained, cells - indent)
        for sentence in parts.scope(self.verdict):
            lines += wrap(muted(sentence), cells - indent)
        if len(lines) == 1:
            lines = [[], *lines]  # Beside the middle row of the letters.
        return [pad(large or [], indent) + (line or []) for large, line in zip_longest(letters, lines)]

    def _time_bar(self, cells: int) -> list[Line]:
        return time_bar.lines(self.verdict.metrics.time_pct, cells, View())

    def _figures(self, cells: int) -> list[Line]:
        figures, software = self.verdict.figures, parts.software(self.verdict)
        if not self.has_class("-wide"):
            return parts.pairs(figures, cells) + parts.pairs(software, cells)
        left = table([[muted(label), strong(value)] for label, value in figures], cells)
        indent = max(map(width, left), default=0) + 4
        if cells - indent < 34:
            return left + parts.pairs(software, cells)
        right = table([[muted(label), text(value)] for label, value in software], cells - indent)
        return [pad(figure or [], indent) + (version or []) for figure, version in zip_longest(left, right)]
