"""The deaths that no probe could report, from the end of a job's output and from exit codes left behind."""

from msgspec.structs import replace

from gputui import events
from gputui.logs import endings
from gputui.protocol.scratch import exit_file
from gputui.recorder import torchrun
from gputui.recorder.recorder import Recorder
from gputui.runs.tail import end_of


def unreported_failures(recorder: Recorder, code: int, cut_off: bool) -> list[events.Failure]:
    """`code` is the command's. `cut_off` says that a process never closed its account."""
    if code < 0:
        return []
    text = end_of(recorder.folder.output_path(recorder.node), endings.TAIL_BYTES).decode(errors="replace")
    hidden = [] if code else _hidden_exits(recorder)
    if len(hidden) == 1 and not recorder.heard_failure:
        return [_with_printed_error(hidden[0], text)]
    return hidden + _printed_failures(recorder, text, code, cut_off)


def _hidden_exits(recorder: Recorder) -> list[events.Failure]:
    """The training processes that exited with a code other than 0."""
    found = []
    for account in recorder.closed_accounts.values():
        path = recorder.pipe.path.with_name(exit_file(account.process))
        written = path.read_bytes() if path.exists() else b""
        if written and (code := written[0]):
            failure = events.Failure(
                t=account.t,
                rank=account.rank,
                kind="exception",
                message=f"exit code {code}",
                program=account.program,
                script=account.script,
                in_training=True,
                hidden_code=code,
            )
            found.append(failure)
    return found


def _with_printed_error(failure: events.Failure, text: str) -> events.Failure:
    """Hydra, and many a script, print an exception themselves and then exit with 1."""
    printed = endings.failure_in(endings.after_the_last_loss(text))
    if printed is None or printed.kind == "signal":
        return failure
    return replace(failure, kind=printed.kind, message=printed.message, stack=printed.stack, hidden_code=None)


def _printed_failures(recorder: Recorder, text: str, code: int, cut_off: bool) -> list[events.Failure]:
    heard = recorder.heard_failure
    cut_off = cut_off or "Segmentation fault" in text.rstrip().rpartition("\n")[2]
    # After an exit with 0 a traceback may be one that the script has caught, so it takes another sign.
    if not (code or cut_off or heard):
        return []
    last_words = endings.after_the_last_loss(text)
    if failures := list(torchrun.silent_deaths(text if code else last_words)):
        return failures
    printed = endings.failure_in(last_words)
    if printed is None:
        return []
    if printed.kind == "signal":
        return [printed] if not heard and (code or cut_off) else []
    # Printed losses are read late, so only the order of the lines shows whether any followed a failure.
    return [printed] if (recorder.reads_printed_steps if heard else code) else []
