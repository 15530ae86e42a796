"""`gputui` and `gputui --preset`, and how any command's errors reach the user."""

import os
import signal
import sys
from typing import Any

import click

from gputui import __version__
from gputui.cli import completers, has_terminal, options
from gputui.cli.help import RootCommand
from gputui.errors import UsageError


@click.group(
    cls=RootCommand, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.option(
    "--preset",
    metavar="P",
    shell_complete=completers.presets,
    help="Start this preset, or YAML file, at once.",
)
@options.preset_options
@options.baseline_options
@options.name_option
@options.notify_option
@options.headless_option
@options.detach_option
@options.json_option
@options.cluster_options
@click.version_option(__version__, message="gputui %(version)s")
@click.pass_context
def gputui(
    context: click.Context,
    /,
    preset: str | None,
    assignments: tuple[str, ...],
    steps: str | None,
    nproc: str | None,
    profile: str | None,
    device: str,
    **shared: Any,
) -> None:
    """Does training work on this machine, and how fast?

    With no arguments, opens the home screen. RUN is an id, a unique prefix of one, a name, `last`, or the
    path of a run's folder.
    """
    given = [
        parameter.opts[0]
        for parameter in context.command.params
        if context.get_parameter_source(parameter.name or "") is click.core.ParameterSource.COMMANDLINE
    ]
    if command := context.invoked_subcommand:
        if given:
            raise UsageError(f"{given[0]} cannot come before `{command}`. See `gputui {command} --help`.")
        return
    if preset is None:
        if needless := [flag for flag in given if flag != "--device"]:
            raise UsageError(f"{needless[0]} needs --preset. `gputui presets` lists them.")
        if not has_terminal():
            raise UsageError("The home screen needs a terminal. Try `gputui --preset tiny-gpt`.")
        from gputui.cli.app import open_app
        from gputui.config.resolve import check_device

        context.exit(open_app(device=check_device(device)))

    from gputui.cli.watch import start_and_watch
    from gputui.config import presets, resolve

    changes = options.changes(assignments, steps=steps, nproc=nproc, profile=profile)
    config = resolve.resolve(presets.load(preset), changes, device)
    context.exit(start_and_watch(config, **shared))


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
