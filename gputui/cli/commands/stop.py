"""`gputui stop`."""

import time

import click

from gputui.cli import completers, options
from gputui.errors import UsageError

_PATIENCE_S = 60


@click.command()
@click.argument("reference", metavar="RUN", shell_complete=completers.runs)
@options.json_option
def stop(reference: str, as_json: bool) -> None:
    """Stop a live run, and wait until it has ended."""
    from gputui.plaintext import plain
    from gputui.runs import store
    from gputui.runs.history import verdict_in

    folders = store.matching(reference)
    live = [folder for folder in folders if folder.is_live()]
    if len(live) > 1:
        raise UsageError(
            f"Several live runs have that name: {', '.join(f.meta.id for f in live)}. Use an id."
        )
    for folder in live:
        folder.request_stop()
        deadline = time.monotonic() + _PATIENCE_S
        while folder.is_live():
            if time.monotonic() > deadline:
                raise UsageError(f"Run {folder.meta.id} was asked to stop, but is still going.")
            time.sleep(0.05)
    verdict = verdict_in((live or folders)[0])
    if as_json:
        options.print_json(verdict)
    else:
        click.echo(plain(f"{verdict.id}: {'' if live else 'It had already ended. '}{verdict.headline}"))
