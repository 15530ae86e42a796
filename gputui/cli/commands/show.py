"""`gputui show`."""

import click

from gputui.cli import completers, options


@click.command()
@click.argument("reference", metavar="[RUN]", shell_complete=completers.runs, default="last")
@options.headless_option
@options.json_option
def show(reference: str, headless: bool, as_json: bool) -> int:
    """Open a run, or re-attach to a live one.

    Headless, it prints the run as it stands and returns.
    """
    from gputui.runs import store

    folder = store.find(reference)
    _ = folder.meta
    if options.wants_app(headless, as_json):
        from gputui.cli.app import open_app

        return open_app(folder)
    from gputui.cli.headless import print_verdict
    from gputui.cli.output import warn
    from gputui.runs.run import Run

    print_verdict(Run(folder), as_json=as_json)
    warn(folder.notify_failures())
    return 0
