import sys

import click

from gputui.cli import options


@click.command()
@options.json_option
def runs(as_json: bool) -> None:
    """List the runs, newest first."""
    from gputui.analysis.history import verdict_in
    from gputui.report import listings
    from gputui.report.terminal import Terminal
    from gputui.runs import store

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
