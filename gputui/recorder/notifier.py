"""The process behind --notify. Its stdin is a pipe from the recorder, with a line for each stall.

It is the recorder's sibling, as the recorder takes all of its own descendants for the job: it would wait
for the command, signal it and count its memory. So, too, it outlives a recorder that is killed, and says so.
"""

import hashlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from gputui.config.secrets import MASK, masked, program_only
from gputui.events import to_json
from gputui.plaintext import plain
from gputui.protocol import variables
from gputui.runs.folder import RunFolder
from gputui.runs.run_list import load_verdict
from gputui.units import signal_name

TIME_LIMIT_S = 300
_QUOTED_BYTES = 4000
_QUOTED_CHARACTERS = 200
_OCCASIONS = {"end": "the run ended", "stall": "the run stalled", "sweep": "the sweep ended"}
_LONG_WORD = re.compile(r"[\w+=%.~-]{8,}")
_WAIT_FOR_STACKS_S = 1.5
_POLL_S = 0.1


class Notification(NamedTuple):
    event: Literal["end", "stall", "sweep"]
    message: str
    """One line for a person."""
    document: bytes
    """JSON, for the command's stdin."""


def deliver(command: str, notification: Notification) -> str | None:
    """Runs the command in a shell. Returns None, or a sentence on its failure that holds no secret."""
    try:
        problem = _run_command(command, notification)
    except (OSError, ValueError) as error:
        problem = f"could not start: {getattr(error, 'strerror', None) or error}."
    when = _OCCASIONS[notification.event]
    return problem and f"When {when}, the --notify command ({program_only(command)}) {problem}"


def _run_command(command: str, notification: Notification) -> str | None:
    extra_variables = {
        variables.EVENT: notification.event,
        variables.MESSAGE: " ".join(plain(notification.message).split())[:2000],
    }
    # Files, not pipes: the command need not read, and what it leaves running may go on writing.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as output:
        stdin.write(notification.document + b"\n")
        stdin.seek(0)
        process = subprocess.Popen(
            command,
            shell=True,
            stdin=stdin,
            stdout=output,
            stderr=output,
            env=os.environ | extra_variables,
            start_new_session=True,
        )
        try:
            code = process.wait(TIME_LIMIT_S)
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"had not finished after {TIME_LIMIT_S} s, and was killed."
        if code == 0:
            return None
        output.seek(max(output.seek(0, os.SEEK_END) - _QUOTED_BYTES, 0))
        last_line = plain(output.read().decode(errors="replace")).strip().rpartition("\n")[2]
    how = f"exited with {code}" if code > 0 else f"was ended by {signal_name(-code)}"
    return f"{how}: {_without_secrets(last_line, command)[:_QUOTED_CHARACTERS]}" if last_line else f"{how}."


def _without_secrets(output: str, command: str) -> str:
    """Masks each address and each long word of the command's arguments, which an error may repeat."""
    output = re.sub(r"(\w+://)\S+", rf"\1{MASK}", masked(output))
    arguments = command.strip().removeprefix(program_only(command).removesuffix(MASK).strip())
    for word in sorted(_LONG_WORD.findall(arguments), key=len, reverse=True):
        output = output.replace(word, MASK)
    return output


def main() -> None:
    """The arguments are the run's folder, and which ends to tell of: always, on_failure or never."""
    folder, ends = RunFolder(Path(sys.argv[1])), sys.argv[2]
    command = os.environ.pop(variables.NOTIFY)
    # A scheduler signals every process of a job whose time is up, and that is news. This ends with the run.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    for step in sys.stdin:
        time.sleep(_WAIT_FOR_STACKS_S)
        _notify(folder, command, f"stall.{step.strip()}", _stall(folder))
    if ends == "never":
        return
    while folder.is_live():  # Another node may still be at work, or writing the verdict.
        time.sleep(_POLL_S)
    _notify(folder, command, "end", _end(folder, only_a_failure=ends == "on_failure"))


def _notify(folder: RunFolder, command: str, about: str, notification: Notification | None) -> None:
    # All nodes are most often given the same command, and then only one of them runs it.
    name = f"{about}.{hashlib.sha256(os.fsencode(command)).hexdigest()[:4]}"
    if notification and folder.claim_notification(name) and (problem := deliver(command, notification)):
        folder.report_notify_failure(problem)


def _stall(folder: RunFolder) -> Notification | None:
    from gputui.analysis.failure import stalls
    from gputui.runs.run import Run

    if not folder.meta_path.exists():
        return None
    run = Run(folder)
    verdict = run.verdict()
    description = stalls.describe(run, verdict.stalls[-1]) if verdict.stalls else verdict.headline
    message = f"{verdict.name} ({verdict.id}) has stalled: {description}"
    return Notification("stall", message, to_json(verdict, pretty=True))


def _end(folder: RunFolder, *, only_a_failure: bool) -> Notification | None:
    if not folder.meta_path.exists():  # The user has removed it.
        return None
    verdict = load_verdict(RunFolder(folder.path))  # Read afresh, as it may have a new name.
    if only_a_failure and not verdict.exit_code:
        return None
    message = f"{verdict.name} ({verdict.id}) {verdict.status}: {verdict.headline}"
    return Notification("end", message, to_json(verdict, pretty=True))


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        RunFolder(Path(sys.argv[1])).report_notify_failure(f"--notify met an error of gputui's: {error!r}")
        raise
