"""Running a command, and how its errors reach the user."""

import os
import signal
import sys

import click

from gputui.cli.commands.root import gputui
from gputui.errors import UsageError

gputui.add_listed_commands()


def _arguments() -> list[str]:
    for word in sys.argv[1:]:
        if word != word.encode(errors="replace").decode():
            raise UsageError(f"The argument {word!a} is not valid UTF-8.")
    return sys.argv[1:]


def dispatch() -> None:
    try:
        sys.exit(gputui.main(_arguments(), prog_name="gputui", standalone_mode=False))
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except (UsageError, click.ClickException, OSError, UnicodeError) as error:
        from gputui.analysis.verdict import EXIT_USAGE
        from gputui.plaintext import plain

        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"gputui: {plain(message)}", err=True)
        os._exit(EXIT_USAGE)  # Without flushing stdout, which may be what failed.
    except click.Abort:
        sys.exit(130)
