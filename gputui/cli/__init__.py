"""The command line. Each command parses first, and then imports only what it needs."""

import gc
import os
import sys


def has_terminal() -> bool:
    """The app draws on stderr."""
    return all(map(os.isatty, (0, 1, 2))) and os.environ.get("TERM") != "dumb"


def main() -> None:
    # Starting up makes many objects and no garbage, and collecting as often as usual costs a tenth of it.
    gc.set_threshold(20_000)
    if None in (sys.stdin, sys.stdout, sys.stderr):
        from gputui.cli.output import open_closed_streams

        open_closed_streams()
    if not sys.argv[1:] and has_terminal():
        from gputui.cli.app import open_app

        sys.exit(open_app())  # With nothing to parse, the first frame does not wait for click.
    from gputui.cli.commands.root import dispatch

    dispatch()
