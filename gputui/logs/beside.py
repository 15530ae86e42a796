"""Event files and tables show no crash. The text log beside them, in an output folder, may."""

from contextlib import suppress
from pathlib import Path

from gputui.config.secrets import masked_text
from gputui.errors import UsageError
from gputui.logs import endings
from gputui.logs.content import Content
from gputui.logs.files import EventLog, Log

_TEXT_SUFFIXES = (".log", ".out", ".err")
_SLACK_S = 60
_MOST_LOGS = 8


def error_beside(log: Log, top: Path) -> str | None:
    """Says so if a text log in the run's folder, or in one above it up to `top`, ends in a crash.

    One that is older than the run's own files is an earlier job's.
    """
    if log.path.suffix in _TEXT_SUFFIXES:
        return None
    own = [file.path for file in log.board.files] if isinstance(log, EventLog) else [log.path]
    folders = [folder for folder in own[-1].parents if folder == top or top in folder.parents]
    with suppress(OSError, UsageError):
        since = max(path.stat().st_mtime for path in own) - _SLACK_S
        texts = [path for folder in folders for path in folder.iterdir() if path.suffix in _TEXT_SUFFIXES]
        recent = [path for path in texts if path.is_file() and path.stat().st_mtime >= since]
        for path in recent[:_MOST_LOGS]:
            if failure := endings.read(Content(path).last_text(endings.TAIL_BYTES)).failure:
                return f"{path.name}, in the same folder, ends with an error: {masked_text(failure.message)}"
    return None
