"""A whole run as text: its plots, then its verdict."""

from itertools import zip_longest

from gputui.analysis.verdict import Verdict
from gputui.report.panels.pages import main_panels
from gputui.report.panels.panel import View
from gputui.report.text import marks
from gputui.report.text.lines import Line, gap, hanging, muted, pad, strong, wrap
from gputui.report.views import memory, profile, ranks, source, speedups, status
from gputui.report.views import verdict as parts
from gputui.runs.run import Run

_PLOT_ROWS = 11
_TWO_ACROSS_FROM = 90


def report(run: Run, verdict: Verdict, cells: int, *, color: bool) -> list[Line]:
    """The whole report. The verdict comes last, where a terminal leaves it in view."""
    held = memory.details(verdict, cells, View(color=color))
    covered, gain = parts.coverage(verdict), speedups.gain(verdict)
    sections = [
        [
            status.short_identity(run, verdict, cells, muted(verdict.id)),
            *source.summary(verdict, cells),
        ],
        plots(run, verdict, cells, color=color),
        ranks.rows(run, cells),
        profile.summary(run, cells, View(color=color)),
        parts.pairs(verdict.figures, cells) + parts.pairs(parts.software(verdict), cells),
        parts.stack(verdict, cells),
        [strong(memory.title(verdict), "accent"), *held] if held else [],
        parts.check_rows(verdict.checks, cells) + (wrap(muted(covered), cells) if covered else []),
        parts.findings(verdict, cells),
        parts.notices(verdict, cells),
        headline(verdict, cells) + parts.advice(verdict, cells) + (wrap(gain, cells) if gain else []),
    ]
    if verdict.cause and not verdict.cause.stack and not verdict.metrics.steps:
        sections = [sections[0], *sections[-2:]]  # Nothing ran, so the cause is all there is to say.
    return [line for section in sections if section for line in [[], *section]][1:]


def headline(verdict: Verdict, cells: int) -> list[Line]:
    label = marks.status_mark(verdict.status) + gap(2)
    return (
        hanging(label, strong(verdict.headline), cells)
        if cells > 40
        else [label, *wrap(strong(verdict.headline), cells)]
    )


def plots(run: Run, verdict: Verdict, cells: int, *, color: bool) -> list[Line]:
    if not (run.lead.steps or run.traits.is_attached):
        return []
    across = 2 if cells >= _TWO_ACROSS_FROM else 1
    columns = (cells - 4 * (across - 1)) // across
    panels = [make(run, verdict.metrics, View(color=color)) for make in main_panels(run)]
    blocks = [
        [panel.title(columns), *panel.body(columns, _PLOT_ROWS)]
        for panel in panels
        if panel.chart or panel.bars
    ]
    lines: list[Line] = []
    for start in range(0, len(blocks), across):
        lines.append([])
        for row in zip_longest(*blocks[start : start + across]):
            lines.append([span for line in row for span in pad(line or [], columns + 4)])
    return lines[1:]
