"""`gputui fit`."""

from functools import partial

import click

from gputui.cli import completers, options
from gputui.cli.help import GroupedCommand
from gputui.errors import UsageError, suggest


@click.command(cls=GroupedCommand, context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@click.option(
    "--preset", "preset_name", metavar="P", shell_complete=completers.presets, help="The preset to try."
)
@click.option("--vary", "key", default="batch_size", metavar="KEY", help="What to raise; batch_size.")
@click.option(
    "--max", "most", type=click.IntRange(1, 10**9), metavar="N", help="An upper bound. A CPU needs one."
)
@click.option("--headroom", type=click.IntRange(0, 90), default=10, metavar="PCT", help="To leave spare; 10.")
@options.unconfined_option
@options.preset_options
@options.headless_option
@options.json_option
def fit(
    command: tuple[str, ...],
    preset_name: str | None,
    key: str,
    most: int | None,
    headroom: float,
    unconfined: bool,
    assignments: tuple[str, ...],
    device: str,
    headless: bool,
    as_json: bool,
    **shorthands: str | None,
) -> int:
    """Find the largest batch that fits, and the fastest. It starts from the preset's own, or from --set."""
    from gputui.cli import trials
    from gputui.config.resolve import editable, resolve, value_of
    from gputui.hardware.gpus import installed_gpu
    from gputui.report.views.trials import fit_result
    from gputui.trials.fit import NEEDS_A_BOUND, NO_BOUND, Fit

    changes = options.changes(assignments, **shorthands)
    keys = [key, *(changed for changed in changes if changed not in shorthands)]
    (preset,) = trials.chosen_presets(filter(None, [preset_name]), command, keys)
    on_cpu = device == "cpu" or (installed_gpu() is None and (device == "auto" or bool(command)))
    if key == "steps":
        raise UsageError("fit sets the steps itself. Give --vary the setting that takes memory.")
    if key not in editable(preset):
        raise UsageError(f"{preset.name} has no setting '{key}' to raise. {suggest(key, editable(preset))}")
    config = resolve(preset, ({key: "1"} if command else {}) | changes, device).for_device(
        "cpu" if on_cpu else "gpu"
    )
    if not (start := str(value_of(config, key))).isdecimal():
        raise UsageError(f"fit raises a whole number, and {key} is {start}.")
    if on_cpu and most is None:
        raise UsageError(NEEDS_A_BOUND)
    most = most or NO_BOUND
    search = Fit(
        preset, key, changes, device, (min(max(int(start), 1), most), most), headroom / 100, unconfined
    )
    trials.watch(search, headless=headless, as_json=as_json)
    options.print_result(search.result, as_json, partial(fit_result, search.result))
    if search.stopped:
        return 130
    if search.result.failure:
        return 3
    return 0 if search.result.recommended else 1
