"""Starting a run and watching it, in the app or headless."""

import dataclasses
import sys

from msgspec.structs import replace

from gputui.cli import notifying, options, signals
from gputui.cli.app import open_app, still_going
from gputui.config.run_config import Config, Sample
from gputui.errors import UsageError
from gputui.recorder import launch
from gputui.runs.history import verdict_in


def start_and_watch(
    config: Config,
    launch_options: launch.LaunchOptions,
    *,
    headless: bool,
    detach: bool,
    as_json: bool,
    baseline: str | None = None,
    repeat: int = 1,
) -> int:
    """Starts a run and watches it. Returns gputui's exit code."""
    if config.notify is not None:
        notifying.check(config.notify)
    if baseline is not None:
        from gputui.runs.references import baseline_of

        config = replace(config, baseline=baseline_of(baseline, config))
    if repeat > 1:
        if detach or launch_options.run_id:
            raise UsageError("--repeat cannot go with --detach or --run-id.")
        return _repeat(config, launch_options, repeat, as_json)
    if detach:
        folder = launch.start(config, launch_options)
        if as_json:
            options.print_json(verdict_in(folder))
        else:
            print(folder.meta.id)
        print(still_going(folder), file=sys.stderr)
        return 0
    if options.wants_app(headless, as_json):
        return open_app(
            launch.start(config, launch_options, stdin="typed"), started=True, device=config.device
        )
    return _repeat(config, launch_options, 1, as_json)


def _repeat(config: Config, launch_options: launch.LaunchOptions, count: int, as_json: bool) -> int:
    """Runs it `count` times, headless. The last run is told about the others, and its verdict covers all."""
    earlier: list[Sample] = []
    unpassed: list[str] = []
    folders = []
    for left in reversed(range(count)):
        baseline, lifeline = None if left else config.baseline, launch.Lifeline()
        told = [] if left else unpassed
        trial = replace(config, earlier=list(earlier), earlier_unpassed=told, baseline=baseline)
        place = dataclasses.replace(launch_options, notify_of_end="on_failure") if left else launch_options
        with signals.passed_on(lifeline, is_command=config.traits.has_own_exit_code):
            folder = launch.start(trial, place, lifeline=lifeline, stdin="inherited")
            folders.append(folder)
            # Imported while the workload starts.
            from gputui.analysis.compare.settings import usable_sample
            from gputui.cli import headless

            run = headless.follow(folder, launch_options.node, as_json)
        if not left or (verdict := run.verdict()).exit_code:
            break
        earlier += filter(None, [usable_sample(verdict)])
        if not verdict.passed:
            unpassed.append(verdict.id)
    code = headless.print_verdict(run, as_json=as_json, run_was_followed=True).exit_code
    notifying.wait_for_runs(folders)
    return code
