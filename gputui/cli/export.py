import sys

import click

from gputui.cli import completion
from gputui.errors import UsageError


@click.command()
@click.argument("reference", metavar="RUN", shell_complete=completion.runs)
@click.option(
    "--to",
    "kind",
    required=True,
    type=click.Choice(["csv", "markdown", "text", "tensorboard", "mlflow", "wandb"]),
)
@click.option(
    "-o", "--output", type=click.Path(), help="A file, by default stdout; or a tracker's folder or URI."
)
def export(reference: str, kind: str, output: str | None) -> None:
    """Write a run in another format, or to a tracker."""
    from gputui.analysis.judge import verdict_of
    from gputui.report.export import WRITERS
    from gputui.runs import store
    from gputui.runs.run import Run

    run = Run(store.find(reference))
    if kind not in WRITERS:
        from gputui.report.trackers import send

        click.echo(send(kind, run, verdict_of(run), output))
        return
    _, write = WRITERS[kind]
    target = sys.stdout.fileno() if output in (None, "-") else str(output)
    try:
        with open(target, "w", encoding="utf-8", closefd=isinstance(target, str)) as file:
            write(run, verdict_of(run), file)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot write {output or 'to stdout'}: {error.strerror}.") from None
