"""What `sweep` and `fit` share: choosing what to run, and watching the trials."""

import signal
import time
from collections.abc import Iterable

from gputui.cli import options
from gputui.cli.progress import ProgressDisplay
from gputui.config import presets
from gputui.config.presets import Preset
from gputui.errors import UsageError
from gputui.report.text.lines import join, strong, text
from gputui.report.views import trials as report
from gputui.trials.runner import Trials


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


def watch(trials: Trials, *, headless: bool, as_json: bool) -> None:
    if options.wants_app(headless, as_json):
        from gputui.cli.app import open_app
        from gputui.tui.screens.trials import TrialsScreen

        open_app(screen=lambda: TrialsScreen(trials))
        if not trials.done:
            trials.stop()
    signal.signal(signal.SIGTERM, lambda *_: trials.stop())
    signal.signal(signal.SIGINT, lambda *_: trials.kill() if trials.stopped else trials.stop())
    progress, said = ProgressDisplay(), len(trials.finished)
    warned = None
    while not trials.done:
        trials.poll()
        for verdict in trials.finished[said:]:
            progress.say(join(report.trial_cells(verdict, trials.goal)))
            said += 1
            if not (warned or trials.done) and (warned := report.warning(trials)):
                progress.say(strong("! ", "warn") + text(warned))
        if trials.current:
            progress.show(report.progress(trials), trials.current.meta.id)
            time.sleep(0.1)
    progress.clear()
