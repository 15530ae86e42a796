"""`gputui sweep`."""

import click

from gputui.cli import completers, options
from gputui.cli.help import GroupedCommand
from gputui.errors import UsageError


@click.command(cls=GroupedCommand, context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@click.option(
    "--preset",
    "names",
    multiple=True,
    metavar="P",
    shell_complete=completers.presets,
    help="A preset. Give several to compare them.",
)
@click.option(
    "--vary",
    multiple=True,
    metavar="KEY=A,B",
    shell_complete=completers.settings,
    help="Values of a setting, or of {KEY} in the command.",
)
@click.option(
    "--repeat", type=click.IntRange(1, 1000), default=3, metavar="N", help="Runs of each variant; 3."
)
@options.preset_options
@options.by_option
@options.notify_option
@options.markdown_option
@options.headless_option
@options.json_option
def sweep(
    command: tuple[str, ...],
    names: tuple[str, ...],
    vary: tuple[str, ...],
    repeat: int,
    assignments: tuple[str, ...],
    device: str,
    by: str | None,
    notify: str | None,
    markdown: bool,
    headless: bool,
    as_json: bool,
    **shorthands: str | None,
) -> int:
    """Run variants in turns, each in a fresh process, and compare them."""
    from gputui.analysis.compare import goals
    from gputui.cli import notifying, trials
    from gputui.cli.commands.compare import print_comparison
    from gputui.trials.sweep import Sweep, parse_vary, variants

    varied, changes = parse_vary(vary), options.changes(assignments, **shorthands)
    presets = trials.chosen_presets(
        names, command, [*varied, *(key for key in changes if key not in shorthands)]
    )
    series = Sweep(
        variants(presets, varied, changes, device), repeat, None if by is None else goals.parse(by)
    )
    notifier = None if notify is None else notifying.SweepNotifier(series, notify)
    trials.watch(series, headless=headless or markdown, as_json=as_json)
    groups = series.groups()
    print_comparison(groups, series.goal, markdown=markdown, as_json=as_json)
    if len(groups) > 1:
        click.echo(f"See it again with `gputui compare {series.id}`.", err=True)
    if notifier:
        notifier.wait()
    if series.stopped:
        return 130
    if problem := series.goal_problem:
        raise UsageError(
            f"{problem} The runs are kept: rank them with `gputui compare {series.id} --by NAME`."
        )
    return 3 if all(verdict.status == "crashed" for verdict in series.finished) else 0
