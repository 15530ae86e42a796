"""Starts a run and watches it, in the app or headless, where it forwards signals and handles --repeat."""

import dataclasses
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from msgspec.structs import replace

from gputui.cli import notifying, options
from gputui.cli.app import open_app, still_going
from gputui.config.resolve import for_nodes
from gputui.config.run_config import Config, SpeedSample
from gputui.errors import UsageError
from gputui.recorder import launch
from gputui.runs.run_list import load_verdict

_FOR_ANY_RUN = (signal.SIGINT, signal.SIGTERM)
_FOR_A_COMMAND = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)


def start_and_watch(
    config: Config,
    *,
    name: str | None,
    notify: str | None,
    headless: bool,
    as_json: bool,
    detach: bool = False,
    baseline: str | None = None,
    repeat: int = 1,
    run_id: str | None = None,
    nnodes: int = 1,
    node_rank: int = 0,
    **rendezvous: str | None,
) -> int:
    """Takes the options that the commands which start a run share. Returns gputui's exit code."""
    for_torchrun = {key.replace("_", "-"): value for key, value in rendezvous.items() if value is not None}
    config = for_nodes(replace(config, notify=notify), nnodes, node_rank, run_id, for_torchrun)
    launch_options = launch.LaunchOptions(name, run_id, node_rank)
    if notify is not None:
        notifying.check(notify)
    if baseline is not None:
        from gputui.runs.groups import baseline_of

        config = replace(config, baseline=baseline_of(baseline, config))
    if repeat > 1:
        if detach or launch_options.run_id:
            raise UsageError("--repeat cannot go with --detach or --run-id.")
        return _repeat(config, launch_options, repeat, as_json)
    if detach:
        folder = launch.start(config, launch_options)
        if as_json:
            options.print_json(load_verdict(folder))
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
    earlier: list[SpeedSample] = []
    unpassed: list[str] = []
    folders = []
    for left in reversed(range(count)):
        baseline, lifeline = None if left else config.baseline, launch.Lifeline()
        reported_unpassed = [] if left else unpassed
        trial = replace(config, earlier=list(earlier), earlier_unpassed=reported_unpassed, baseline=baseline)
        place = dataclasses.replace(launch_options, notify_of_end="on_failure") if left else launch_options
        with _forwarding_signals(lifeline, is_command=config.traits.has_own_exit_code):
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


@contextmanager
def _forwarding_signals(lifeline: launch.Lifeline, *, is_command: bool) -> Iterator[None]:
    """A command gets them as it would bare, and any other run is stopped. A second Ctrl+C kills."""
    interrupted = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        lifeline.send(signal.SIGKILL if number == signal.SIGINT and interrupted else number)
        interrupted = interrupted or number == signal.SIGINT
        if number == signal.SIGTSTP:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)  # Returns when the shell lets this process go on.
            signal.signal(number, handle)
            lifeline.send(signal.SIGCONT)

    numbers = list(_FOR_ANY_RUN)
    if is_command:
        numbers += [number for number in _FOR_A_COMMAND if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
