"""The command line. Each command parses first, and then imports only what it needs."""

import os
import sys

import click

from gputui.cli import doctor, export, presets, rm, root, runs, show, stop
from gputui.errors import UsageError

for _command in (doctor.doctor, export.export, presets.presets, rm.rm, runs.runs, show.show, stop.stop):
    root.gputui.add_command(_command)


def main() -> None:
    try:
        sys.exit(root.gputui.main(prog_name="gputui", standalone_mode=False))
    except (UsageError, click.ClickException) as error:
        from gputui.runs.output import plain
        from gputui.runs.verdict import EXIT_USAGE

        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"gputui: {plain(message)}", err=True)
        sys.exit(EXIT_USAGE)
    except click.Abort:
        sys.exit(130)
    except BrokenPipeError:
        os._exit(1)
