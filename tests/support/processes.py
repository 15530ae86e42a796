"""Waiting for runs and processes."""

import time

import psutil

from gputui.runs import store
from gputui.runs.run import Run


def wait_for(condition, timeout=180, describe=lambda: ""):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out\n{describe()}"
        time.sleep(0.05)
    return result


def wait_for_steps(steps=5):
    """The newest run, once it has got so far."""
    run = Run(wait_for(lambda: store.scan()[0])[0])
    wait_for(lambda: (run.refresh(), run.lead.steps >= steps)[1], describe=lambda: vars(run))
    return run


def recorder_of(folder):
    def is_recorder(process):
        words = process.info["cmdline"] or []
        return str(folder.path) in words and any("gputui.recorder" in word for word in words)

    return wait_for(lambda: next(filter(is_recorder, psutil.process_iter(["cmdline"])), None))


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
