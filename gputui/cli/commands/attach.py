"""`gputui attach`."""

from pathlib import Path
from typing import Any

import click

from gputui.cli import options
from gputui.cli.help import GroupedCommand


@click.command(cls=GroupedCommand)
@click.argument("pid", type=click.IntRange(1))
@click.option(
    "--log",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The log or event file that has its loss, if that is not found.",
)
@options.pattern_option
@options.notify_option
@options.set_option
@options.name_option
@options.headless_option
@options.detach_option
@options.json_option
def attach(
    pid: int, log: Path | None, pattern: str | None, assignments: tuple[str, ...], **shared: Any
) -> int:
    """Watch a process that is already running.

    It shows its card, its CPU and its RAM, and the loss in the log or event file that it writes. Nothing is
    injected and no signal is sent: a stop ends only the watching.
    """

    from gputui.cli.watch import start_and_watch
    from gputui.config.resolve import for_process
    from gputui.logs.content import check_readable
    from gputui.recorder.attached.target import describe

    if log:
        check_readable(log)
    return start_and_watch(for_process(describe(pid), log, pattern, options.changes(assignments)), **shared)
