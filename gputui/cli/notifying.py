"""The command line's part in --notify: checking the command, waiting for it, and notifying of a sweep."""

import re
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from gputui.cli.output import warn
from gputui.errors import UsageError
from gputui.events import to_json
from gputui.recorder import launch
from gputui.runs.folder import RunFolder

if TYPE_CHECKING:
    from gputui.trials.sweep import Sweep

_TIMEOUT_S = 10.0


def check(command: str) -> None:
    """Warns of a misspelt program now, while somebody is awake. The run starts all the same."""
    if not command.strip():
        raise UsageError("--notify takes a shell command, such as 'mail -s gputui me@example.com'.")
    program = command.split()[0]
    if re.fullmatch(r"[\w./+-]+", program):
        asked = subprocess.run(f"command -v -- {program}", shell=True, capture_output=True, check=False)
        if asked.returncode:
            warn([f"The shell does not find '{program}', so --notify will probably fail."])


def wait(is_at_work: Callable[[], bool]) -> None:
    """Gives the command a moment to finish, as a scheduler or a container ends all that outlives gputui."""
    deadline = time.monotonic() + _TIMEOUT_S
    try:
        while is_at_work():
            if time.monotonic() > deadline:
                warn(["The --notify command has not finished, and goes on in the background."])
                return
            time.sleep(0.02)
    except KeyboardInterrupt:
        return


def wait_for_runs(folders: list[RunFolder]) -> None:
    """Waits for the notifiers of those that have ended, and tells of any failure."""
    ended = [folder for folder in folders if not folder.is_live()]
    wait(lambda: any(map(launch.is_notifying, ended)))
    warn(dict.fromkeys(failure for folder in folders for failure in folder.notify_failures()))


class SweepNotifier:
    """Runs the command as soon as a sweep has ended, while the app may still be open."""

    def __init__(self, sweep: "Sweep", command: str) -> None:
        check(command)
        self._sweep, self._command = sweep, command
        self._problem: str | None = None
        self._thread = threading.Thread(target=self._send, daemon=True)
        sweep.notify, sweep.on_done = command, self._thread.start

    def wait(self) -> None:
        wait(self._thread.is_alive)
        wait_for_runs([RunFolder(Path(verdict.path)) for verdict in self._sweep.finished])
        warn(filter(None, [self._problem]))

    def _send(self) -> None:
        from gputui.analysis.compare.comparison import compare
        from gputui.recorder.notifier import Notification, deliver
        from gputui.report.views.trials import sweep_sentence

        comparison = compare(self._sweep.groups(), by=self._sweep.goal)
        message = sweep_sentence(self._sweep, comparison)
        notification = Notification("sweep", message, to_json(comparison.as_document(), pretty=True))
        self._problem = deliver(self._command, notification)
