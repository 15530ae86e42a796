"""`gputui compare`."""

import sys
from typing import TYPE_CHECKING

import click

from gputui.cli import completers, options
from gputui.errors import UsageError

if TYPE_CHECKING:
    from gputui.analysis.compare.comparison import Group
    from gputui.analysis.compare.goals import Goal


@click.command()
@click.argument("references", metavar="RUN RUN...", shell_complete=completers.runs, nargs=-1, required=True)
@options.by_option
@options.markdown_option
@options.headless_option
@options.json_option
def compare(
    references: tuple[str, ...], by: str | None, markdown: bool, headless: bool, as_json: bool
) -> int:
    """Compare runs. The first is the baseline.

    A RUN here can also be repeats joined by commas, a sweep's id, or a saved verdict.json.
    """
    from gputui.analysis.compare import goals
    from gputui.analysis.compare.comparison import labelled, verdicts_of
    from gputui.runs.groups import groups_of

    groups = labelled(groups_of(*references))
    if len(groups) < 2:
        raise UsageError("A comparison needs two runs or more.")
    goal = None if by is None else goals.resolve(goals.parse(by), verdicts_of(groups))
    if options.wants_app(headless or markdown, as_json):
        from gputui.cli.app import open_app
        from gputui.tui.screens.compare import CompareScreen

        return open_app(screen=lambda: CompareScreen(groups, goal))
    print_comparison(groups, goal, markdown=markdown, as_json=as_json)
    return 0


def print_comparison(groups: "list[Group]", by: "Goal | None", *, markdown: bool, as_json: bool) -> None:
    from gputui.analysis.compare.comparison import compare
    from gputui.report.export.markdown import comparison_text
    from gputui.report.panels.panel import View
    from gputui.report.text.terminal import Terminal
    from gputui.report.views import comparison as report
    from gputui.report.views import profile
    from gputui.runs.groups import typical_runs

    terminal = Terminal(sys.stdout)
    if not (groups or as_json):
        return
    runs = typical_runs(groups)
    comparison = compare(groups, runs=runs, by=by)
    if as_json:
        options.print_json(comparison.as_document())
    elif markdown:
        terminal.write(comparison_text(comparison))
    else:
        terminal.print(report.as_lines(comparison, terminal.width, View(color=terminal.color)))
        if len(profiles := profile.torch_profiles(runs)) > 1:
            labels = [group.label for group in groups]
            terminal.print(
                [[], *profile.compared(profiles, labels, comparison.baseline, terminal.width, most=10)]
            )
