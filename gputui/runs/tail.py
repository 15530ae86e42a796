"""Readers that return what a growing file has gained since the last call."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from gputui.runs.overflow import overflow_of

_CHUNK_BYTES = 1 << 20


class Tail:
    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self._unfinished = b""

    @property
    def read_to(self) -> int:
        """The offset of the end of the last whole line."""
        return self.offset - len(self._unfinished)

    def chunks(self) -> Iterator[bytes]:
        """What the file had gained when this was called, so that a fast writer cannot keep it going."""
        try:
            size = self.path.stat().st_size
            if size < self.offset:  # It was cut short or replaced, so it is read again.
                self.offset = 0
                self._unfinished = b""
            if size == self.offset:
                return
            file = self.path.open("rb")
        except OSError:
            return
        with file:
            file.seek(self.offset)
            while self.offset < size and (chunk := file.read(min(_CHUNK_BYTES, size - self.offset))):
                self.offset += len(chunk)
                yield chunk

    def lines(self) -> Iterator[bytes]:
        """New whole lines. One without its newline waits for it."""
        for chunk in self.chunks():
            *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
            yield from lines

    def skip_to_last(self, size_bytes: int) -> bool:
        """Jumps ahead if more than this is unread, and says whether it did."""
        start = self._size() - size_bytes
        skipped = start > self.offset
        self.offset = max(self.offset, start)
        return skipped

    def last_text(self, size_bytes: int) -> str:
        """The last unread bytes as text. It is empty if the file cannot be read."""
        self.skip_to_last(size_bytes)
        return b"".join(self.chunks()).decode(errors="replace")

    def _size(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0


class _Part(NamedTuple):
    descriptor: int
    start: int
    end: int


class StoredTail(Tail):
    """For a run's events or its output, which only grow, but may go on in an overflow."""

    def __init__(self, path: Path, offset: int = 0, held: int | None = None) -> None:
        """`held` is a descriptor of the file, through which it is read even after it has been removed."""
        super().__init__(path, offset)
        self._held = held

    def chunks(self) -> Iterator[bytes]:
        with suppress(OSError), ExitStack() as stack:
            for descriptor, start, end in self._parts(stack):
                while start <= self.offset < end:
                    chunk = os.pread(descriptor, min(_CHUNK_BYTES, end - self.offset), self.offset - start)
                    if not chunk:
                        break
                    self.offset += len(chunk)
                    yield chunk

    def _size(self) -> int:
        with ExitStack() as stack:
            return max((part.end for part in self._parts(stack)), default=0)

    def _parts(self, stack: ExitStack) -> list[_Part]:
        """The overflow is opened first: if it is gone by then, the file has all of it."""
        parts: list[_Part] = []
        for path, start in filter(None, [overflow_of(self.path), (self.path, 0)]):
            with suppress(OSError):
                descriptor = self._held if path == self.path else None
                if descriptor is None:
                    descriptor = stack.enter_context(path.open("rb", buffering=0)).fileno()
                parts.insert(0, _Part(descriptor, start, start + os.fstat(descriptor).st_size))
        return parts
