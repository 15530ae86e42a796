"""Starting a run and watching it, in the app or headless."""

import sys

from msgspec.structs import replace

from gputui.cli import options
from gputui.cli.app import open_app, still_going
from gputui.config.run_config import Config, Sample
from gputui.errors import UsageError
from gputui.recorder import launch
from gputui.runs.history import verdict_in


def start_and_watch(
    config: Config,
    placement: launch.Placement,
    *,
    headless: bool,
    detach: bool,
    as_json: bool,
    baseline: str | None = None,
    repeat: int = 1,
) -> int:
    """Starts a run and watches it. Returns gputui's exit code."""
    if baseline is not None:
        from gputui.runs.references import baseline_of

        config = replace(config, baseline=baseline_of(baseline, config))
    if repeat > 1:
        if detach or placement.run_id:
            raise UsageError("--repeat cannot go with --detach or --run-id.")
        return _repeat(config, placement, repeat, as_json)
    app = options.wants_app(headless, as_json)
    folder = launch.start(config, placement, tied=not (app or detach))
    if detach:
        if as_json:
            options.print_json(verdict_in(folder))
        else:
            print(folder.meta.id)
        print(still_going(folder), file=sys.stderr)
        return 0
    if app:
        return open_app(folder, started=True, device=config.device)
    from gputui.cli import headless as follower

    return follower.print_verdict(follower.follow(folder, placement.node, as_json), as_json=as_json).exit_code


def _repeat(config: Config, placement: launch.Placement, count: int, as_json: bool) -> int:
    """Runs it `count` times. The last run is given the figures of the others, and its verdict covers all."""
    from gputui.analysis.settings import usable_sample
    from gputui.cli import headless

    earlier: list[Sample] = []
    for left in reversed(range(count)):
        trial = replace(config, earlier=list(earlier), baseline=None if left else config.baseline)
        run = headless.follow(launch.start(trial, placement, tied=True), 0, as_json)
        verdict = verdict_in(run.folder)
        if verdict.exit_code:
            break
        earlier += filter(None, [usable_sample(verdict)])
    return headless.print_verdict(run, as_json=as_json).exit_code
