"""The pages of --help: options and commands in named groups."""

import textwrap
from importlib import import_module

import click

COMMANDS = {
    "Start and watch": {
        "run": "Watch any training command, with no change to it.",
        "attach": "Watch a process that is already running.",
        "open": "Read a log, a metrics file or an output folder as a run.",
        "show": "Open a run, or go back to a live one.",
        "stop": "Stop a live run.",
        "presets": "List the presets, or show one's settings.",
    },
    "Make it faster": {
        "tune": "Find what makes a training command faster, and prove it.",
        "fit": "Find the largest batch that fits, and the fastest.",
        "sweep": "Run variants in turns, and compare them.",
        "profile": "Profile the next few steps of a live run.",
    },
    "Look at runs": {
        "runs": "List the runs, newest first.",
        "compare": "Compare runs, with the first as the baseline.",
        "export": "Write a run in another format, or to a tracker.",
        "rm": "Remove runs.",
    },
    "This machine": {
        "doctor": "Say what it has, and what is wrong with it.",
        "completion": "Print the script for a shell's tab completion.",
    },
}
"""By group, each command and its line of help. `commands/NAME.py` defines the command NAME."""

_OWN_OPTIONS = "Options"
"""The group of every option that the tables below do not list."""
_OPTION_GROUPS = {
    "What to measure": ("--profile", "--baseline", "--repeat", "--by"),
    "Output": ("--name", "--notify", "--headless", "--detach", "--markdown", "--json", "--version", "--help"),
}
_FOLDED_GROUP = "Several nodes"
_FOLDED_OPTIONS = {
    ("--nnodes", "--node-rank", "--run-id"): "the number of nodes, this one's number, and their common run.",
    ("--rdzv-endpoint", "--rdzv-backend", "--rdzv-id", "--rdzv-conf", "--master-addr", "--master-port"): (
        "passed to torchrun."
    ),
}
"""Rarely used options. Those of a row share one sentence."""
MOST_WITHOUT_GROUPS = 6
_NAME_COLUMN = 16


class GroupedCommand(click.Command):
    """A command whose options, if they are many, are listed in groups."""

    own_options = _OWN_OPTIONS

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = {
            max(option.opts, key=len): option
            for option in self.get_params(ctx)
            if isinstance(option, click.Option) and not option.hidden
        }
        usages = {flag: _usage(option, ctx) for flag, option in options.items()}
        grouped = {flag for flags in (*_OPTION_GROUPS.values(), *_FOLDED_OPTIONS) for flag in flags}
        groups = {self.own_options: tuple(flag for flag in options if flag not in grouped), **_OPTION_GROUPS}
        if len(options) <= MOST_WITHOUT_GROUPS:
            groups = {self.own_options: tuple(options)}
        # One width for all groups, so that their explanations line up.
        listed = [flag for flags in groups.values() for flag in flags if flag in options]
        column = max(len(usages[flag]) for flag in listed)
        for heading, flags in groups.items():
            rows = [
                (usages[flag].ljust(column), options[flag].help or "") for flag in flags if flag in options
            ]
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)
        _write_folded(usages, formatter)


class RootCommand(GroupedCommand, click.Group):
    """gputui itself. Its commands come last, where they stay in view on a short terminal."""

    own_options = "Run a preset"

    def add_listed_commands(self) -> None:
        for group in COMMANDS.values():
            for name, summary in group.items():
                defined = vars(import_module(f"gputui.cli.commands.{name}")).values()
                (command,) = (
                    value for value in defined if isinstance(value, click.Command) and value.name == name
                )
                command.short_help = summary
                self.add_command(command)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_options(ctx, formatter)
        for heading, group in COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(_NAME_COLUMN), summary) for name, summary in group.items()])


def _usage(option: click.Option, context: click.Context) -> str:
    """The option as it is typed, such as `--steps N`."""
    record = option.get_help_record(context)
    return record[0] if record else option.opts[0]


def _write_folded(usages: dict[str, str], formatter: click.HelpFormatter) -> None:
    sentences = [
        f"{', '.join(usages[flag].removesuffix(' TEXT') for flag in flags)}: {explanation}"
        for flags, explanation in _FOLDED_OPTIONS.items()
        if usages.keys() >= set(flags)
    ]
    if not sentences:
        return
    with formatter.section(_FOLDED_GROUP):
        indent = " " * formatter.current_indent
        for sentence in sentences:
            # click's own wrapping would break a flag at its hyphens.
            lines = textwrap.wrap(
                sentence,
                formatter.width,
                initial_indent=indent,
                subsequent_indent=indent * 2,
                break_on_hyphens=False,
            )
            formatter.write("\n".join(lines) + "\n")
