"""Recording a log or a metrics file: all at once, or as it grows."""

import time
from contextlib import suppress
from pathlib import Path

from gputui import events
from gputui.encodings import encoding_of
from gputui.errors import UsageError
from gputui.logs import endings, files
from gputui.recorder.journal import Journal
from gputui.recorder.recorder import Recorder
from gputui.runs.folder import RunFolder
from gputui.runs.tail import end_of

_KEPT_OUTPUT_BYTES = 1_000_000


def record(recorder: Recorder) -> None:
    """Follows the file until the run is stopped or removed."""
    folder = recorder.folder
    with suppress(OSError):
        folder.output_path().symlink_to(_file_of(folder))
    recorder.start_reading(_file_of(folder))
    while not recorder.stop.asked and folder.meta_path.exists():
        recorder.tick()
        recorder.signals.take()  # There is no job to pass any to, but the recorder's own can stop it.
        recorder.watch_for_trouble()
    recorder.drain()
    # Removed first, as writing through the link would overwrite the user's log.
    folder.output_path().unlink(missing_ok=True)
    _conclude(folder, recorder.journal, stopped=True)


def import_into(folder: RunFolder) -> None:
    """Reads the whole file, with no recorder. Raises UsageError if it has no metrics."""
    journal = Journal(folder, 0)
    for event in files.read(_file_of(folder), folder.meta.config.pattern):
        journal.add(event)
        journal.flush()
    _conclude(folder, journal, stopped=False)
    journal.flush()
    if journal.problem:
        raise UsageError(f"Cannot write a run in {folder.path}: {journal.problem}.")


def _file_of(folder: RunFolder) -> Path:
    return Path(folder.meta.config.file or "")


def _conclude(folder: RunFolder, journal: Journal, *, stopped: bool) -> None:
    """Keeps the file's end as the run's output, and records how it says the job ended."""
    data = end_of(_file_of(folder), _KEPT_OUTPUT_BYTES)
    text = data.decode(encoding_of(data), "replace")
    folder.output_path().write_text(text, encoding="utf-8", newline="")
    failure = endings.failure_in(endings.after_the_last_loss(text[-endings.TAIL_BYTES :]))
    if failure:
        journal.add(failure)
    journal.add(events.Exit(t=time.time(), code=1 if failure else 0, stopped=stopped and not failure))
