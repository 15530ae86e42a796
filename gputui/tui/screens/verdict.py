"""The verdict screen."""

from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, VerticalScroll

from gputui.report import export, marks, status
from gputui.report import verdict as parts
from gputui.report.banner import banner
from gputui.report.lines import Line, fit_parts, gap, muted, pad, spread, strong, table, text, width, wrap
from gputui.runs import store
from gputui.runs.run import Run
from gputui.runs.verdict import Verdict
from gputui.tui.screens.base import Page, footer
from gputui.tui.screens.dialogs import Choice
from gputui.tui.widgets.lines import Lines
from gputui.tui.widgets.recap import Recap


class VerdictScreen(Page):
    """Answers "charts" or "output" to go to the live screen, or None to go further back."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "again", "again", tooltip="Run it again with the same settings"),
        Binding("c", "compare", "compare", tooltip="Compare with the previous run of this preset"),
        Binding("v", "leave('charts')", "charts", tooltip="See the charts"),
        Binding("o", "leave('output')", "output", tooltip="See the workload's output"),
        Binding("x", "export", "export", tooltip="Export the run to a file"),
        Binding("escape", "leave", "back", tooltip="Go back"),
    ]

    def __init__(self, run: Run, verdict: Verdict) -> None:
        super().__init__()
        self.run = run
        self.verdict = verdict

    def compose(self) -> ComposeResult:
        verdict = self.verdict
        yield Lines(self._title, classes="bar")
        with VerticalScroll(id="sheet"):
            yield Lines(self._headline, id="headline")
            if parts.stack(verdict, 80):
                yield Lines(partial(parts.stack, verdict), "Stack", classes="framed")
            with Container(id="facts"):
                yield Lines(partial(parts.checks, verdict), "Checks", id="made", classes="framed")
                yield Lines(self._figures, "Figures", id="figures", classes="framed")
            yield Lines(partial(parts.notices, verdict), id="notices")
            yield Recap(4, self.run)
        yield footer()

    def action_again(self) -> None:
        self.gputui.run_again(self.run.meta)

    def action_compare(self) -> None:
        if earlier := store.previous(self.run.meta):
            self.gputui.compare([earlier, self.run.folder], singly=True)
        else:
            self.notify(f"There is no earlier run of {self.run.meta.config.title}.", markup=False)

    def action_export(self) -> None:
        kinds = {kind[0]: kind for kind in export.WRITERS}
        self.app.push_screen(
            Choice("Export to a file in the working folder, as", kinds),
            lambda key: self._export(kinds[key]) if key else None,
        )

    def _export(self, kind: str) -> None:
        suffix, write = export.WRITERS[kind]
        path = Path(f"gputui-{self.run.folder.path.name}{suffix}").absolute()
        try:
            with path.open("w", encoding="utf-8") as file:
                write(self.run, self.verdict, file)
        except OSError as error:
            self.gputui.complain(f"Cannot write {path}: {error.strerror}.")
        else:
            self.notify(f"Wrote {path}", markup=False)

    def _title(self, cells: int) -> list[Line]:
        mark = marks.status_mark(self.verdict.status)
        left = [strong("Verdict"), *status.identity(self.verdict), muted(self.verdict.id)]
        return [spread(fit_parts(left, cells - width(mark) - 2), mark, cells)]

    def _headline(self, cells: int) -> list[Line]:
        letters = banner(self.verdict.status)
        indent = width(letters[0]) + 3
        words = wrap(strong(self.verdict.headline), cells - indent)
        if skipped := [check.name for check in self.verdict.checks if check.status == "skip"]:
            words += wrap(muted(f"Not checked: {', '.join(skipped)}."), cells - indent)
        words = [gap(0)] * (len(words) == 1) + words
        return [pad(large or [], indent) + (line or []) for large, line in zip_longest(letters, words)]

    def _figures(self, cells: int) -> list[Line]:
        figures, software = parts.figures(self.verdict), parts.software(self.verdict)
        if not self.has_class("-wide"):
            return parts.pairs(figures, cells) + parts.pairs(software, cells)
        left = table([[muted(label), strong(value)] for label, value in figures], cells)
        indent = max(map(width, left), default=0) + 4
        right = table([[muted(label), text(value)] for label, value in software], cells - indent)
        return [pad(a or [], indent) + (b or []) for a, b in zip_longest(left, right)]
