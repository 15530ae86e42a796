import sys
from pathlib import Path

import click

from gputui.errors import UsageError


@click.command()
@click.argument("reference", metavar="RUN")
@click.option("--to", "kind", required=True, type=click.Choice(["csv", "markdown", "text"]))
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), help="Where to write. The default is stdout."
)
def export(reference: str, kind: str, output: Path | None) -> None:
    """Write a run in another format."""
    from gputui.analysis.judge import verdict_of
    from gputui.report.export import WRITERS
    from gputui.runs import store
    from gputui.runs.run import Run

    run = Run(store.find(reference))
    _, write = WRITERS[kind]
    to_stdout = output is None or str(output) == "-"
    try:
        with open(
            sys.stdout.fileno() if to_stdout else str(output), "w", encoding="utf-8", closefd=not to_stdout
        ) as file:
            write(run, verdict_of(run), file)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot write {output or 'to stdout'}: {error.strerror}.") from None
