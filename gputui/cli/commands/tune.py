"""`gputui tune`."""

import math
import sys
from functools import partial

import click

from gputui.cli import completers, options
from gputui.cli.help import GroupedCommand
from gputui.errors import UsageError
from gputui.protocol.speedups import DEFAULT_BUDGET_MINUTES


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
    from gputui.cli import trials
    from gputui.cli.output import LossyTerminal
    from gputui.config import presets, resolve
    from gputui.report.text.lines import Line, muted
    from gputui.report.views import tuning, tuning_trials, verdict
    from gputui.trials.tune.tuner import Tuner

    if not 0 < budget < math.inf:
        raise UsageError(f"--budget takes a number of minutes above 0, not {budget:g}.")
    tuner = Tuner(
        resolve.resolve(presets.of_command(command)),
        budget_s=60 * budget,
        only=None if only is None else resolve.parse_only(only),
        lowers_precision=lower_precision,
        may_go_unconfined=unconfined,
    )
    if options.wants_app(headless, as_json):
        from gputui.cli.app import open_app
        from gputui.tui.screens.tune import TuneScreen

        tuner.poll()  # A command that cannot start is an error here, and not in the app.
        open_app(screen=lambda: TuneScreen(tuner))
        tuner.stop()
    errors, announced = LossyTerminal(sys.stderr), None

    def news() -> list[Line]:
        """A result is shown as soon as it is proved, since the search may go on for minutes."""
        nonlocal announced
        if not (proved := tuner.search.proved) or proved.changes == announced or tuner.done:
            return []
        announced = proved.changes
        return [[], *tuning.so_far(tuner.result, errors.width), muted("Ctrl+C stops with this result."), []]

    trials.follow(
        tuner,
        lambda trial: [tuning_trials.trial_line(trial, tuner.finished)],
        lambda: (tuning_trials.progress(tuner), tuner.purpose),
        news,
    )
    if tuner.search.failure and tuner.failed_baseline:
        errors.print(verdict.stack(tuner.failed_baseline, errors.width))
    options.print_result(tuner.result, as_json, partial(tuning.report, tuner.result))
    if tuner.stopped:
        return 130
    return 3 if tuner.search.failure else 0
