"""Helpers for the tests of `tune` and --speedups."""

import os
import sys
from pathlib import Path

from support.commands import SCRIPTS, verdict_of


def contents(folder):
    """Everything under a folder: each link's target or file's bytes, with its mode and times."""
    found = {}
    for top, folders, files in os.walk(folder):
        for path in (Path(top, name) for name in folders + files):
            status = path.lstat()
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            # A change to a file's owner, its links or its attributes shows in its ctime.
            found[path] = content, status.st_mode, status.st_mtime_ns, status.st_ctime_ns
    return found


def sped_up(speedups, *arguments, launcher=("--", sys.executable), file=SCRIPTS / "tunable.py"):
    """The verdict of a short run, and the lines that it printed."""
    options = ["--speedups", speedups] if speedups else []
    options += ["--set=checks.warn_stall_s=off"]  # Compiling may take any time.
    verdict = verdict_of("run", *options, *launcher, file, *arguments, "short", code=0)
    return verdict, Path(verdict["path"], "output.log").read_text().splitlines()


def said(lines, label):
    """What follows the label on the first line that starts with it."""
    return next(line for line in lines if line.startswith(label)).removeprefix(label).strip()


def scout_of(speedups, *arguments, **options):
    """The measurement of a real trial that chooses among these."""
    from gputui.protocol.speedups import in_order
    from gputui.protocol.trials import Choosing

    names = in_order(speedups.split(","))
    return trial_of("", *arguments, choosing=Choosing(names, names), is_profiled=True, **options)


def trial_of(speedups, *arguments, file=SCRIPTS / "tunable.py", steps=12, choosing=None, is_profiled=False):
    """The measurement of one real trial."""
    from gputui.config import presets, resolve
    from gputui.protocol.speedups import in_order
    from gputui.protocol.trials import Pace
    from gputui.recorder.launch import DEFAULT_OPTIONS
    from gputui.trials.tune.budget import TrialRequest
    from gputui.trials.tune.timed_trial import TimedTrial, TrialState
    from support.processes import wait_for

    config = resolve.resolve(presets.of_command([sys.executable, str(file), *arguments]))
    pace = Pace(steady_s=0, most_s=600, steps=steps, is_profiled=is_profiled, choosing=choosing)
    request = TrialRequest(frozenset(in_order(speedups.split(","))), pace)
    trial = TimedTrial(request, config, DEFAULT_OPTIONS, is_concurrent=False)

    def is_over():
        trial.poll()
        if trial.state is TrialState.WAITING:
            trial.release()
        return trial.measurement

    wait_for(is_over, timeout=600)
    assert trial.measurement.failure is None, trial.measurement.failure
    return trial.measurement


def outcomes(result):
    return {row["name"]: row["outcome"] for row in result["tried"]}


def reasons(result):
    return {row["name"]: row["reason"] for row in result["tried"]}
