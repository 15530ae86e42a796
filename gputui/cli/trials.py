"""What `sweep`, `fit` and `tune` share on the command line: choosing presets, and watching the trials."""

import signal
import time
from collections.abc import Callable, Iterable

from gputui.analysis.verdict import Verdict
from gputui.cli import options
from gputui.cli.output import ProgressDisplay
from gputui.config import presets
from gputui.config.presets import Preset
from gputui.errors import UsageError
from gputui.report.text.lines import Line, join, strong, text
from gputui.report.views import trials as report
from gputui.trials.lifecycle import Result, SequentialTrials, TrialSeries

_POLL_S = 0.1


def chosen_presets(names: Iterable[str], command: tuple[str, ...], keys: Iterable[str]) -> list[Preset]:
    names = list(names)
    if bool(names) == bool(command):
        raise UsageError("Give either --preset, or a command after --.")
    own_steps = any("{steps}" in word for word in command)
    keys = [
        key for key in keys if (key != "steps" or own_steps) and not key.startswith(("checks.", "profile."))
    ]
    for key in keys if command else ():
        if not any("{" + key + "}" in word for word in command):
            raise UsageError(f"The command has no {{{key}}} to put the value in.")
    return [presets.load(name) for name in names] or [presets.of_command(command, keys=keys)]


def follow(
    series: TrialSeries[Result],
    describe: Callable[[Result], list[Line]],
    progress: Callable[[], tuple[Line, str]],
    news: Callable[[], list[Line]] = list,
) -> None:
    """Polls a series to its end. `progress` gives the progress line and its stage, while a trial runs."""
    signal.signal(signal.SIGTERM, lambda *_: series.stop())
    signal.signal(signal.SIGINT, lambda *_: series.kill() if series.stopped else series.stop())
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: series.kill())
    display, shown = ProgressDisplay(), len(series.finished)
    while not series.done:
        series.poll()
        for result in series.finished[shown:]:
            for line in describe(result):
                display.say(line)
            shown += 1
        for line in news():
            display.say(line)
        if series.running:
            display.show(*progress())
            time.sleep(_POLL_S)
    display.clear()


def watch(trials: SequentialTrials, *, headless: bool, as_json: bool) -> None:
    if options.wants_app(headless, as_json):
        from gputui.cli.app import open_app
        from gputui.tui.screens.trials import TrialsScreen

        open_app(screen=lambda: TrialsScreen(trials))
        trials.stop()
    warning = None

    def describe(verdict: Verdict) -> list[Line]:
        nonlocal warning
        lines = [join(report.trial_cells(verdict, trials.goal))]
        if not (warning or trials.done) and (warning := report.warning(trials)):
            lines.append(strong("! ", "warn") + text(warning))
        return lines

    follow(trials, describe, lambda: (join(report.progress_parts(trials)), f"trial {len(trials.finished)}"))
