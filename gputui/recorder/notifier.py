"""The process behind --notify. Its stdin is a pipe from the recorder, with a line for each stall.

It is the recorder's sibling, as the recorder takes all of its own descendants for the job: it would wait
for the command, signal it and count its memory. So, too, it outlives a recorder that is killed, and says so.
"""

import hashlib
import os
import signal
import sys
import time
from pathlib import Path

from gputui.protocol import variables
from gputui.recorder.notify import News, deliver
from gputui.runs.folder import RunFolder

_WAIT_FOR_STACKS_S = 1.5
_POLL_S = 0.1


def main() -> None:
    """The arguments are the run's folder, and which ends to tell of: always, on_failure or never."""
    folder, ends = RunFolder(Path(sys.argv[1])), sys.argv[2]
    command = os.environ.pop(variables.NOTIFY)
    # A scheduler signals every process of a job whose time is up, and that is news. This ends with the run.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    for step in sys.stdin:
        time.sleep(_WAIT_FOR_STACKS_S)
        _tell(folder, command, f"stall.{step.strip()}", _stall(folder))
    if ends == "never":
        return
    while folder.is_live():  # Another node may still be at work, or writing the verdict.
        time.sleep(_POLL_S)
    _tell(folder, command, "end", _end(folder, only_a_failure=ends == "on_failure"))


def _tell(folder: RunFolder, command: str, about: str, news: News | None) -> None:
    # All nodes are most often given the same command, and then only one of them runs it.
    name = f"{about}.{hashlib.sha256(os.fsencode(command)).hexdigest()[:4]}"
    if news and folder.claim_notification(name) and (problem := deliver(command, news)):
        folder.report_notify_failure(problem)


def _stall(folder: RunFolder) -> News | None:
    from gputui.analysis import stalls
    from gputui.events import to_json
    from gputui.runs.run import Run

    if not folder.meta_path.exists():
        return None
    run = Run(folder)
    verdict = run.verdict()
    words = stalls.describe(run, verdict.stalls[-1]) if verdict.stalls else verdict.headline
    return News("stall", f"{verdict.name} ({verdict.id}) has stalled: {words}", to_json(verdict, pretty=True))


def _end(folder: RunFolder, *, only_a_failure: bool) -> News | None:
    from gputui.events import to_json
    from gputui.runs.history import verdict_in

    if not folder.meta_path.exists():  # The user has removed it.
        return None
    verdict = verdict_in(RunFolder(folder.path))  # Read afresh, as it may have a new name.
    if only_a_failure and not verdict.exit_code:
        return None
    message = f"{verdict.name} ({verdict.id}) {verdict.status}: {verdict.headline}"
    return News("end", message, to_json(verdict, pretty=True))


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        RunFolder(Path(sys.argv[1])).report_notify_failure(f"--notify met an error of gputui's: {error!r}")
        raise
