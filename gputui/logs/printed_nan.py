"""A quick search of a text for a printed loss that is not finite."""

import math
import re

from gputui.logs.reading import Reading
from gputui.logs.text import TextReader
from gputui.plaintext import plain
from gputui.protocol.logged import must_be_finite

_NON_FINITE = re.compile(rb"(nan|inf|infinity)\b")
_MOST_UNFINISHED_BYTES = 4_000


class NanSearch:
    """Takes a text as it comes."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, chunk: bytes) -> str | None:
        """The first line that has one."""
        data = (self._unfinished + chunk).replace(b"\r", b"\n")
        self._unfinished = data.rpartition(b"\n")[2][-_MOST_UNFINISHED_BYTES:]
        lines = filter(may_hold_nan, data.split(b"\n")) if may_hold_nan(data) else ()
        return next((text_of(raw) for raw in lines if has_nan(reading_of(raw))), None)


def may_hold_nan(data: bytes) -> bool:
    """A quick look, which spares nearly all output the slow reading."""
    lower = data.lower()
    return b"loss" in lower and _NON_FINITE.search(lower) is not None


def text_of(raw: bytes) -> str:
    return plain(raw.decode(errors="replace"))


def reading_of(raw: bytes) -> Reading | None:
    reading = TextReader().read(text_of(raw))
    # A progress bar may show NaN until it has a first value.
    return None if reading and reading.redrawn and not reading.counter else reading


def has_nan(reading: Reading | None) -> bool:
    values = reading.values if reading else {}
    return any(must_be_finite(name) and not math.isfinite(value) for name, value in values.items())
