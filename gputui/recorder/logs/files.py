"""Making a run from a log or a metrics file."""

import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from gputui import events
from gputui.encodings import encoding_of
from gputui.errors import UsageError
from gputui.recorder.journal import Journal
from gputui.recorder.logs import endings
from gputui.recorder.logs.fields import LOOKED_FOR
from gputui.recorder.logs.reader import LogReader
from gputui.runs.folder import RunFolder
from gputui.runs.tail import Tail

MAX_JSON_BYTES = 100_000_000
_WRAPPING = re.compile(r"^(```|//|#).*", re.MULTILINE)
_KEPT_OUTPUT_BYTES = 1_000_000


def check_readable(path: Path) -> None:
    if not path.is_file():
        what = "is not a plain file" if path.exists() else "does not exist"
        raise UsageError(f"{path} {what}." + " `gputui show` opens a run's folder." * path.is_dir())
    if not os.access(path, os.R_OK):
        raise UsageError(f"{path} cannot be read: permission denied.")


def import_into(folder: RunFolder) -> None:
    """Raises UsageError if the file has no metrics."""
    config = folder.meta.config
    path, reader, journal = Path(config.file or ""), LogReader(config.pattern), Journal(folder, 0)

    def save() -> None:
        for record in reader.records(live=False):
            journal.add(record)
        journal.flush()

    if not _read_as_json(path, reader):
        for chunk in Tail(path).chunks():
            reader.feed(chunk)
            save()
    reader.finish()
    save()
    if not reader.axis.found:
        wanted = f"the pattern {config.pattern}" if config.pattern else LOOKED_FOR
        hint = "" if config.pattern else r" For another form, give --pattern 'cost (?P<loss>\S+)'."
        raise UsageError(f"{path} has no metrics. gputui looked for {wanted}.{hint}")
    conclude(folder, journal.add, stopped=False)
    journal.flush()
    if journal.problem:
        raise UsageError(f"Cannot write a run in {folder.path}: {journal.problem}.")


def conclude(folder: RunFolder, add: Callable[[events.Record], None], *, stopped: bool) -> None:
    """Keeps the file's end as the run's output, and records how it says the job ended."""
    tail = Tail(Path(folder.meta.config.file or ""))
    tail.skip_to_last(_KEPT_OUTPUT_BYTES)
    data = b"".join(tail.chunks())
    text = data.decode(encoding_of(data), "replace")
    folder.output_path().write_text(text, encoding="utf-8", newline="")
    failure = endings.failure_in(endings.after_the_last_loss(text[-endings.TAIL_BYTES :]))
    if failure:
        add(failure)
    add(events.Exit(t=time.time(), code=1 if failure else 0, stopped=stopped and not failure))


def _read_as_json(path: Path, reader: LogReader) -> bool:
    with path.open("rb") as file:
        head = file.read(4096)
        encoding = encoding_of(head)
        if not _WRAPPING.sub("", head.decode(encoding, "ignore")).lstrip().startswith(("{", "[")):
            return False
        whole_file = path.suffix.lower() == ".json"
        if path.stat().st_size > MAX_JSON_BYTES:
            if whole_file:
                raise UsageError(
                    f"{path}: a JSON file can be {MAX_JSON_BYTES // 10**6} MB at most. Use JSON Lines."
                )
            return False
        text = (head + file.read()).decode(encoding, "replace")
    try:
        return reader.feed_json(json.loads(_WRAPPING.sub("", text)))
    except RecursionError:
        raise UsageError(f"{path}: the JSON is nested too deeply.") from None
    except ValueError as error:
        # JSON Lines, and logs whose lines start with a bracket, are not one document and are read as text.
        if '"log_history"' in text[:4096] or (whole_file and "Extra data" not in str(error)):
            raise UsageError(f"{path} is not valid JSON: {error}.") from None
        return False
