"""`gputui runs`."""

import sys

import click

from gputui.cli import options


@click.command()
@options.json_option
def runs(as_json: bool) -> None:
    """List the runs, newest first."""
    from gputui.report.text.terminal import Terminal
    from gputui.report.views import listings
    from gputui.runs import store
    from gputui.runs.history import verdict_in

    folders, problems = store.scan()
    for problem in problems:
        click.echo(f"gputui: {problem}", err=True)
    verdicts = [verdict_in(folder) for folder in folders]
    if as_json:
        options.print_json(verdicts)
    elif verdicts:
        terminal = Terminal(sys.stdout)
        terminal.print(listings.runs(verdicts, terminal.width))
    else:
        click.echo("There are no runs yet. Start one with `gputui --preset tiny-gpt`.", err=True)
