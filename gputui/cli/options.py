"""The options and the output that several commands share."""

import sys
from collections.abc import Callable, Iterable
from functools import reduce
from typing import TYPE_CHECKING

import click

from gputui.cli import completers, has_terminal
from gputui.protocol.requests import PROFILE_KINDS

if TYPE_CHECKING:
    from gputui.report.text.lines import Line


_Callback = Callable[..., object]
_Decorator = Callable[[_Callback], _Callback]

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document, and nothing else."
)
headless_option = click.option("--headless", is_flag=True, help="Print text in place of the app.")
detach_option = click.option("--detach", is_flag=True, help="Start the run, print its id and return.")
set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    shell_complete=completers.settings,
    help="A parameter, checks.NAME or profile.NAME.",
)
pattern_option = click.option(
    "--pattern", metavar="REGEX", help="Reads printed metrics: named groups such as loss and step."
)
markdown_option = click.option("--markdown", is_flag=True, help="Print the comparison as Markdown.")
profile_option = click.option(
    "--profile",
    type=click.Choice(PROFILE_KINDS),
    metavar="KIND",
    help="Profile by torch, python or nvtx, or trace nan or memory.",
)
unconfined_option = click.option(
    "--unconfined", is_flag=True, help="Run trials even if the kernel cannot keep them from your files."
)
name_option = click.option("--name", metavar="TEXT", help="A name for the run.")
by_option = click.option(
    "--by", metavar="NAME[:max]", help="Rank by a metric's best value: the lowest, or with :max the highest."
)
notify_option = click.option(
    "--notify",
    metavar="COMMAND",
    help="A shell command to run when the run ends or stalls, with the verdict's JSON on its stdin.",
)


def _together(*options: _Decorator) -> _Decorator:
    """One decorator for several options, which --help lists in this order."""
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


preset_options = _together(
    set_option,
    profile_option,
    click.option("--steps", metavar="N", help="Short for --set steps=N."),
    click.option("--nproc", metavar="N", help="Run on N ranks, under torchrun."),
    click.option("--device", default="auto", metavar="D", help="auto, cpu, cuda, cuda:N, mps or xpu."),
)
baseline_options = _together(
    click.option(
        "--baseline",
        metavar="RUN",
        shell_complete=completers.runs,
        help="Fail if slower or larger than this run or verdict.json.",
    ),
    click.option(
        "--repeat", type=click.IntRange(1, 1000), default=1, metavar="N", help="Run it N times, headless."
    ),
)
node_options = _together(
    click.option("--run-id", metavar="ID", help="The run that all nodes record into."),
    click.option("--nnodes", type=click.IntRange(1), default=1, metavar="N", help="Nodes in the run."),
    click.option("--node-rank", type=click.IntRange(0), default=0, metavar="N", help="This node's number."),
)
_FOR_TORCHRUN = ("rdzv-endpoint", "rdzv-backend", "rdzv-id", "rdzv-conf", "master-addr", "master-port")
cluster_options = _together(
    node_options,
    *(click.option(f"--{name}", metavar="TEXT", help="Passed to torchrun.") for name in _FOR_TORCHRUN),
)


def changes(assignments: Iterable[str], **shorthands: str | None) -> dict[str, str]:
    from gputui.config.resolve import parse_assignments

    return parse_assignments(assignments) | {
        {"profile": "profile.kind"}.get(key, key): text
        for key, text in shorthands.items()
        if text is not None
    }


def wants_app(headless: bool, as_json: bool) -> bool:
    return has_terminal() and not (headless or as_json)


def print_json(value: object) -> None:
    from gputui.events import to_json

    sys.stdout.buffer.write(to_json(value, pretty=True) + b"\n")
    sys.stdout.buffer.flush()


def print_result(result: object, as_json: bool, lines_at: "Callable[[int], Iterable[Line]]") -> None:
    """Prints a command's result: as JSON, or as the lines that show it at the terminal's width."""
    from gputui.report.text.terminal import Terminal

    if as_json:
        print_json(result)
    else:
        terminal = Terminal(sys.stdout)
        terminal.print(lines_at(terminal.width))
