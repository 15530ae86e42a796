"""Recording a job that gputui starts: a preset's worker, or the user's command."""

import os
import signal
import time
from importlib import import_module
from pathlib import Path

from gputui import events
from gputui.logs import endings
from gputui.protocol import variables
from gputui.protocol.notices import Topic
from gputui.recorder import processes, profilers, torchrun
from gputui.recorder.recorder import Recorder
from gputui.recorder.spawn import spawn
from gputui.runs.tail import Tail


def record(recorder: Recorder) -> None:
    """Starts the job, and returns when it and all its processes have ended."""
    folder, node, journal = recorder.folder, recorder.node, recorder.journal
    processes.adopt_orphans()
    try:
        process = spawn(folder, node, recorder.pipe.path)
    except OSError as error:
        journal.add(events.Failure(t=time.time(), kind="exception", message=f"it cannot start: {error}"))
        journal.add(events.Exit(t=time.time(), node=node, code=126))
        return
    if advice := profilers.nsys_advice(folder, os.environ.get(variables.INVOCATION, "gputui ...")):
        journal.add(events.Notice(t=time.time(), topic=Topic.NO_NSYS, text=advice))
    workload = processes.Workload(process.pid)
    recorder.start_sampling()
    if not recorder.config.traits.has_worker:
        recorder.start_reading(folder.output_path(node))
    # Import numpy while the workload starts. Earlier it would delay that, and later the verdict.
    import_module("gputui.runs.run")
    ended_by_itself = _supervise(recorder, workload)
    recorder.drain()
    code = -signal.SIGKILL if workload.exit_code is None else workload.exit_code
    if ended_by_itself and code > 0:
        for failure in _printed_failures(folder.output_path(node), recorder.heard_failure):
            journal.add(failure)
    journal.add(events.Exit(t=time.time(), node=node, code=code, stopped=not ended_by_itself))


def _supervise(recorder: Recorder, workload: processes.Workload) -> bool:
    """Waits until the job ends or must end, and then ends what is left. Says whether it ended by itself."""
    try:
        while workload.reap() and workload.exit_code is None and not recorder.must_end:
            recorder.tick()
            recorder.watch_for_trouble()
        return workload.exit_code is not None
    finally:
        if recorder.config.nnodes > 1 and workload.exit_code != 0:
            recorder.folder.report_death()
        workload.end(meanwhile=recorder.tick)


def _printed_failures(output: Path, heard_failure: bool) -> list[events.Failure]:
    """The deaths that no probe could report, from the end of the job's output."""
    tail = Tail(output)
    tail.skip_to_last(endings.TAIL_BYTES)
    text = b"".join(tail.chunks()).decode(errors="replace")
    failures = list(torchrun.silent_deaths(text))
    if failures or heard_failure:
        return failures
    printed = endings.failure_in(endings.after_the_last_loss(text))
    return [printed] if printed else []
