"""Recording a log or a metrics file: all at once, or as it grows."""

import time
from contextlib import suppress
from pathlib import Path

from gputui import events
from gputui.config.secrets import masked_text
from gputui.encodings import encoding_of
from gputui.errors import UsageError
from gputui.logs import endings, files
from gputui.logs.reader import LogReader
from gputui.protocol.notices import Topic
from gputui.recorder.journal import Journal
from gputui.recorder.recorder import Recorder
from gputui.runs.folder import RunFolder
from gputui.runs.tail import end_of

_KEPT_OUTPUT_BYTES = 1_000_000
_MANY_SKIPS = 20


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
    _conclude(folder, recorder.journal, _read_the_end(folder), stopped=True)


def import_into(folder: RunFolder) -> None:
    """Reads the whole file, with no recorder. Raises UsageError if it has no metrics and no error."""
    journal, pattern = Journal(folder, 0), folder.meta.config.pattern
    reader = LogReader(pattern)
    for event in files.read(_file_of(folder), reader):
        journal.add(event)
        journal.flush()
    ending = endings.LastWords() if reader.read_a_document else _read_the_end(folder)
    if not (reader.axis.found or ending.failure or ending.unknown_error):
        raise files.no_metrics(_file_of(folder), pattern)
    if ending == endings.LastWords() and (words := _why_cut_short(reader)):
        journal.add(events.Notice(t=time.time(), topic=Topic.CUT_SHORT, text=words))
    _conclude(folder, journal, ending, stopped=False)
    journal.flush()
    if journal.problem:
        raise UsageError(f"Cannot write a run in {folder.path}: {journal.problem}.")


def _why_cut_short(reader: LogReader) -> str | None:
    if place := reader.totals.shortfall():
        return f"The log stops at {place}, and does not say why. The job has died, or is still going."
    if (skips := reader.totals.skips_at_the_end) >= _MANY_SKIPS:
        return f"After its last loss, the log has {skips:,} lines that say a batch or a step was skipped."
    if reader.bytes_since_a_step > endings.TAIL_BYTES and not reader.read_a_document:
        return (
            "The log goes on for megabytes after its last loss, and gputui reads only their end for errors."
        )
    return None


def _file_of(folder: RunFolder) -> Path:
    return Path(folder.meta.config.file or "")


def _last_text(folder: RunFolder, size_bytes: int) -> str:
    data = end_of(_file_of(folder), size_bytes)
    return data.decode(encoding_of(data), "replace")


def _read_the_end(folder: RunFolder) -> endings.LastWords:
    return endings.read(_last_text(folder, endings.TAIL_BYTES), folder.meta.config.pattern)


def _conclude(folder: RunFolder, journal: Journal, ending: endings.LastWords, *, stopped: bool) -> None:
    """Keeps the file's end as the run's output, and records how it says the job ended."""
    folder.output_path().write_text(_last_text(folder, _KEPT_OUTPUT_BYTES), encoding="utf-8", newline="")
    if ending.failure:
        journal.add(ending.failure)
    elif ending.unknown_error:
        quoted = masked_text(ending.unknown_error)
        words = f"The log has an error near its end, which may have ended the job: {quoted}"
        journal.add(events.Notice(t=time.time(), topic=Topic.UNKNOWN_ERROR, text=words))
    was_stopped = (stopped or ending.was_interrupted) and not ending.failure
    journal.add(events.Exit(t=time.time(), code=1 if ending.failure else 0, stopped=was_stopped))
