"""Which live run, if any, a process on a GPU belongs to."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from gputui.analysis.verdict import Verdict
from gputui.hardware.jobs import Owner
from gputui.runs.folder import RunFolder


def run_of(owner: Owner, runs: Iterable[tuple[RunFolder, Verdict]]) -> RunFolder | None:
    """The run that is attached to the process, or that has started it and so has its output."""
    for folder in (folder for folder, verdict in runs if verdict.status == "running"):
        if process := folder.meta.config.process:
            if process.is_same(owner.pid, owner.started):
                return folder
            continue
        with suppress(OSError):
            streams = (os.stat(f"/proc/{owner.pid}/fd/{stream}") for stream in (1, 2))
            if any(stat.S_ISFIFO(one.st_mode) and folder.has_output_pipe(one.st_ino) for one in streams):
                return folder
    return None
