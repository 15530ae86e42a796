"""The parts of a rotated log in a folder: train.log.2.gz, train.log.1 and train.log."""

import re

from gputui.logs.content import HEAD_BYTES, Content
from gputui.logs.files import TextLog
from gputui.logs.text import TextReader
from gputui.plaintext import encoding_of, plain
from gputui.protocol.limits import ends_of

_BACKUPS_END = re.compile(r"([._-]\d[\d._-]*)?(\.gz)?$")


def original_name(name: str) -> str:
    """The name that a file had before it was rotated or packed."""
    return _BACKUPS_END.sub("", name, count=1)


def joined(logs: list[TextLog]) -> list[TextLog]:
    """Takes logs that are listed newest first, and joins a backup to its log if that goes on where it ends.

    Any other backup stays a run of its own, as it may be an earlier job's.
    """
    kept: list[TextLog] = []
    latest: dict[object, TextLog] = {}
    for log in logs:
        key = log.path.parent, original_name(log.path.name)
        later = latest.get(key)
        if later and not (log.table or later.table) and _goes_on(log.content, later.parts[0]):
            later.earlier.insert(0, log.content)
        else:
            latest[key] = log
            kept.append(log)
    return kept


def _goes_on(earlier: Content, later: Content) -> bool:
    before = _places(earlier.last_text(HEAD_BYTES))
    after = _places(later.head.decode(encoding_of(later.head), "replace"))
    if not (before and after):
        return False
    # A fresh job that logs less often starts later too, but at about its own interval.
    interval = after[1][1] - after[0][1] if len(after) > 1 else 0
    return after[0] > before[-1] and (after[0][0] > before[-1][0] or after[0][1] > interval)


def _places(text: str) -> list[tuple[float, int]]:
    """The epoch and the step of each line that has a value and says where it is."""
    reader = TextReader()
    readings = filter(None, (reader.read(plain(ends_of(line))) for line in text.splitlines()))
    return [(one.epoch or 0, one.counter or 0) for one in readings if one.values and one.has_a_place]
