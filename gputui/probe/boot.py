"""This process's one recording, and the start of the probe. It imports no torch, as a script may not."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from gputui.probe.core.recording import Recording
from gputui.probe.observers.profiling.schedule import ProfileSchedule

if TYPE_CHECKING:
    from gputui.probe.core.hooks import Hooks

recording = Recording(make_profiler=ProfileSchedule)
hooks: Hooks | None = None
"""The core's, once they are in place."""
os.register_at_fork(after_in_child=recording.after_fork)


def attach_to_torch() -> None:
    """Call it once torch has been imported. It raises if this torch lacks something that the core needs."""
    global hooks
    try:
        from gputui.probe.assembly import assemble

        hooks = assemble(recording)
    except Exception as error:
        recording.report_no_hooks(error)
        raise
