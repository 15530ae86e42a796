"""`gputui export`."""

import sys

import click

from gputui.cli import completers
from gputui.cli.help import GroupedCommand
from gputui.errors import UsageError

_FORMATS = ("csv", "markdown", "text", "html", "tensorboard", "mlflow", "wandb")


@click.command(cls=GroupedCommand)
@click.argument("reference", metavar="RUN", shell_complete=completers.runs)
@click.option(
    "--to",
    "kind",
    required=True,
    type=click.Choice(_FORMATS),
    metavar="FORMAT",
    help=f"One of {', '.join(_FORMATS)}.",
)
@click.option(
    "-o", "--output", type=click.Path(), help="A file, by default stdout; or a tracker's folder or URI."
)
def export(reference: str, kind: str, output: str | None) -> None:
    """Write a run in another format, or to a tracker."""
    from gputui.report.export.formats import FORMATS, Tracker
    from gputui.report.export.trackers import send_with
    from gputui.runs import store
    from gputui.runs.run import Run

    run, chosen = Run(store.find(reference)), FORMATS[kind]
    if isinstance(chosen, Tracker):
        click.echo(send_with(chosen.send, kind, run, output))
        return
    target = sys.stdout.fileno() if output in (None, "-") else str(output)
    try:
        with open(target, "w", encoding="utf-8", closefd=isinstance(target, str)) as file:
            chosen.write(run, run.verdict(), file)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot write {output or 'to stdout'}: {error.strerror}.") from None
