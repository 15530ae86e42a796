"""`gputui tune`."""

import math
import signal
import sys
import time
from typing import TYPE_CHECKING

import click

from gputui.cli import completers, options
from gputui.cli.help import GroupedCommand
from gputui.errors import UsageError
from gputui.protocol.speedups import DEFAULT_BUDGET_MINUTES

if TYPE_CHECKING:
    from gputui.trials.tune.tuner import Tuner

_POLL_S = 0.05


@click.command(cls=GroupedCommand, context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option(
    "--budget",
    type=float,
    default=DEFAULT_BUDGET_MINUTES,
    metavar="MINUTES",
    help=f"The most that it may take; {DEFAULT_BUDGET_MINUTES}.",
)
@click.option("--only", metavar="A,B", shell_complete=completers.speedups, help="Try only these speed-ups.")
@click.option("--lower-precision", is_flag=True, help="Also try tf32 and bf16, which change the maths.")
@options.unconfined_option
@options.headless_option
@options.json_option
def tune(
    command: tuple[str, ...],
    budget: float,
    only: str | None,
    lower_precision: bool,
    unconfined: bool,
    headless: bool,
    as_json: bool,
) -> int:
    """Find what makes a training command faster, with no change to it, and prove it."""
    from gputui.config import presets, resolve, speedups
    from gputui.trials.tune.tuner import Tuner

    if not 0 < budget < math.inf:
        raise UsageError(f"--budget takes a number of minutes above 0, not {budget:g}.")
    tuner = Tuner(
        resolve.resolve(presets.of_command(command)),
        budget_s=60 * budget,
        only=None if only is None else speedups.parse(only, "--only"),
        lowers_precision=lower_precision,
        may_go_unconfined=unconfined,
    )
    if options.wants_app(headless, as_json):
        from gputui.cli.app import open_app
        from gputui.tui.screens.tune import TuneScreen

        tuner.poll()  # A command that cannot start is an error here, and not in the app.
        open_app(screen=lambda: TuneScreen(tuner))
        tuner.stop()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: tuner.stop())
    _follow(tuner)
    _print(tuner, as_json=as_json)
    if tuner.stopped:
        return 130
    return 3 if tuner.search.failure else 0


def _follow(tuner: "Tuner") -> None:
    from gputui.cli.progress import ProgressDisplay
    from gputui.report.views import tuning

    progress, said = ProgressDisplay(), len(tuner.measurements)
    while not tuner.done:
        tuner.poll()
        for trial in tuner.measurements[said:]:
            progress.say(tuning.trial_line(trial, tuner.measurements))
            said += 1
        if not tuner.done and tuner.heats.round:
            progress.show(tuning.progress(tuner), tuner.heats.round.purpose)
            time.sleep(_POLL_S)
    progress.clear()


def _print(tuner: "Tuner", *, as_json: bool) -> None:
    from gputui.cli.outlet import LossyTerminal
    from gputui.report.text.terminal import Terminal
    from gputui.report.views import tuning, verdict

    if tuner.search.failure and tuner.failed_baseline:
        errors = LossyTerminal(sys.stderr)
        errors.print(verdict.stack(tuner.failed_baseline, errors.width))
    if as_json:
        options.print_json(tuner.result)
    else:
        terminal = Terminal(sys.stdout)
        terminal.print(tuning.whole(tuner.result, terminal.width))
