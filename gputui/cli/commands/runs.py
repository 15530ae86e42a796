"""`gputui runs`."""

import sys
from typing import TYPE_CHECKING

import click

from gputui.cli import options
from gputui.cli.help import GroupedCommand

if TYPE_CHECKING:
    from gputui.analysis.compare.goals import Goal
    from gputui.analysis.verdict import Verdict


@click.command(cls=GroupedCommand)
@click.argument("words", metavar="[WORD...]", nargs=-1)
@click.option("--filter", "filters", multiple=True, metavar="WORDS", help="The same as giving the words.")
@click.option("-n", "--limit", type=click.IntRange(1, 10**9), metavar="N", help="List only the first N.")
@options.by_option
@options.json_option
def runs(
    words: tuple[str, ...], filters: tuple[str, ...], limit: int | None, by: str | None, as_json: bool
) -> None:
    """List the runs, newest first.

    With words, only those that have them all in their id, name, status, device, command or commit.
    """
    from itertools import islice

    from gputui.analysis.compare import goals, ranking
    from gputui.cli.output import warn
    from gputui.report.text.lines import wrap
    from gputui.report.text.terminal import Terminal
    from gputui.report.views import listings
    from gputui.runs import store
    from gputui.runs.run_list import load_verdict, with_logged_metrics

    goal, wanted = None if by is None else goals.parse(by), " ".join([*words, *filters])
    folders, unreadable = store.scan()
    for run in () if sys.stdout.isatty() and not as_json else unreadable:
        click.echo(f"gputui: {run.reason}", err=True)  # Whoever filters the list would miss its row.
    found = (
        (folder, verdict) for folder in folders if listings.matches(verdict := load_verdict(folder), wanted)
    )
    if goal and (verdicts := [with_logged_metrics(folder, verdict) for folder, verdict in found]):
        goal = goals.resolve(goal, verdicts)
        verdicts = [verdicts[index] for index in listings.best_first(verdicts, goal)[:limit]]
        warn(filter(None, [ranking.direction_hint(goal)]))
    else:
        verdicts = [verdict for _, verdict in islice(found, limit)]
    remaining = None if limit is None else limit - len(verdicts)
    unreadable = listings.unreadable_runs(unreadable, wanted)[:remaining]
    if as_json:
        others = [
            {"id": run.folder.path.name, "name": run.folder.path.name, "path": str(run.folder.path)}
            | {"status": listings.UNREADABLE, "passed": False, "headline": run.reason}
            for run in unreadable
        ]
        options.print_json([*(_with_values(verdicts, goal) if goal else verdicts), *others])
    elif verdicts or unreadable:
        terminal = Terminal(sys.stdout)
        rows = [line for run in unreadable for line in wrap(listings.unreadable_row(run), terminal.width)]
        terminal.print([*(listings.runs(verdicts, terminal.width, by=goal) if verdicts else []), *rows])
    elif folders:
        click.echo(f"No run matches {wanted!r}.", err=True)
    else:
        click.echo("There are no runs yet. Start one with `gputui --preset tiny-gpt`.", err=True)


def _with_values(verdicts: "list[Verdict]", goal: "Goal") -> list[dict[str, object]]:
    import msgspec

    from gputui.analysis.compare import goals

    return [
        msgspec.to_builtins(verdict) | {"by": str(goal), "by_value": goals.value(verdict, goal)}
        for verdict in verdicts
    ]
