"""`gputui stop`."""

import math
import time

import click

from gputui.cli import completers, options
from gputui.cli.help import GroupedCommand
from gputui.errors import UsageError

_KILLING_TAKES_S = 120
"""How long after the grace it waits, for the kill and for the other nodes."""
_QUIET_S = 0.5


@click.command(cls=GroupedCommand)
@click.argument("reference", metavar="RUN", shell_complete=completers.runs)
@click.option(
    "--grace",
    "grace_s",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="How long a command may take to save and leave; 120, and 0 kills at once.",
)
@options.json_option
def stop(reference: str, grace_s: float | None, as_json: bool) -> None:
    """Stop a live run, and wait until it has ended."""
    from gputui.cli.output import ProgressDisplay
    from gputui.plaintext import plain
    from gputui.report.text.lines import text
    from gputui.runs import store
    from gputui.runs.folder import DEFAULT_GRACE_S
    from gputui.runs.run_list import load_verdict

    grace_s = DEFAULT_GRACE_S if grace_s is None else grace_s
    if not math.isfinite(grace_s):
        raise UsageError("--grace takes a number of seconds.")
    folders = store.matching(reference)
    live = [folder for folder in folders if folder.is_live()]
    if len(live) > 1:
        raise UsageError(
            f"Several live runs have that name: {', '.join(folder.meta.id for folder in live)}. Use an id."
        )
    for folder in live:
        folder.request_stop(grace_s)
        started, progress = time.monotonic(), ProgressDisplay()
        while folder.is_live():
            waited_s = time.monotonic() - started
            if waited_s > grace_s + _KILLING_TAKES_S:
                raise UsageError(f"Run {folder.meta.id} was asked to stop, but is still going.")
            if _QUIET_S < waited_s < grace_s and not folder.meta.config.traits.is_attached:
                waiting = f"Waiting up to {grace_s - waited_s:.0f} s for it to save and leave."
                progress.show(
                    text(f"{waiting} `gputui stop {folder.meta.id} --grace 0` kills it."), "stopping"
                )
            time.sleep(0.05)
        progress.clear()
    verdict = load_verdict((live or folders)[0])
    if as_json:
        options.print_json(verdict)
    else:
        click.echo(plain(f"{verdict.id}: {'' if live else 'It had already ended. '}{verdict.headline}"))
