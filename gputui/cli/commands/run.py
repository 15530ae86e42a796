"""`gputui run`."""

from typing import Any

import click

from gputui.cli import completers, options
from gputui.cli.help import GroupedCommand


@click.command(cls=GroupedCommand, context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@options.set_option
@click.option("--steps", metavar="N", help="How many steps to expect, for the progress bar.")
@click.option(
    "--speedups",
    metavar="auto|A,B",
    shell_complete=completers.auto_or_speedups,
    help="Speed it up. auto keeps whatever proves faster.",
)
@options.pattern_option
@options.profile_option
@options.baseline_options
@options.name_option
@options.notify_option
@options.headless_option
@options.detach_option
@options.json_option
@options.node_options
def run(
    command: tuple[str, ...],
    assignments: tuple[str, ...],
    steps: str | None,
    speedups: str | None,
    pattern: str | None,
    profile: str | None,
    **shared: Any,
) -> int:
    """Watch any training command, with no change to it."""
    from msgspec.structs import replace

    from gputui.cli.watch import start_and_watch
    from gputui.config import presets, resolve

    config = resolve.resolve(
        presets.of_command(command, pattern), options.changes(assignments, steps=steps, profile=profile)
    )
    if speedups is not None:
        config = replace(config, speedups=resolve.parse_speedups(speedups))
    return start_and_watch(config, **shared)
