"""Reading a whole log or metrics file."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gputui import events
from gputui.encodings import encoding_of
from gputui.errors import UsageError
from gputui.logs.fields import LOOKED_FOR
from gputui.logs.reader import LogReader

MAX_JSON_BYTES = 100_000_000
_CHUNK_BYTES = 1 << 20
_WRAPPING = re.compile(r"^(```|//|#).*", re.MULTILINE)


def check_readable(path: Path) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is not a plain file. `gputui show` opens a run's folder.")
    if not path.is_file():
        raise UsageError(f"{path} {'is not a plain file' if path.exists() else 'does not exist'}.")
    if not os.access(path, os.R_OK):
        raise UsageError(f"{path} cannot be read: permission denied.")


def read(path: Path, reader: LogReader) -> Iterator[events.Record]:
    """The steps and notices in a file."""
    if not _read_as_json(path, reader):
        for chunk in _chunks(path):
            reader.feed(chunk)
            yield from reader.records(live=False)
    reader.finish()
    yield from reader.records(live=False)


def no_metrics(path: Path, pattern: str | None) -> UsageError:
    wanted = f"the pattern {pattern}" if pattern else LOOKED_FOR
    hint = "" if pattern else r" For another form, give --pattern 'cost (?P<loss>\S+)'."
    return UsageError(f"{path} has no metrics. gputui looked for {wanted}.{hint}")


def _chunks(path: Path) -> Iterator[bytes]:
    """What the file holds now, so that a job that is still writing it cannot keep this going."""
    left = path.stat().st_size
    with path.open("rb") as file:
        while left > 0 and (chunk := file.read(min(_CHUNK_BYTES, left))):
            left -= len(chunk)
            yield chunk


def _read_as_json(path: Path, reader: LogReader) -> bool:
    """Feeds the file to the reader if it is one JSON document of rows, and says whether it was."""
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
