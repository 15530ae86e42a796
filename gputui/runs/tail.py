"""Reading a file that is still growing."""

from collections.abc import Iterator
from pathlib import Path

_CHUNK_BYTES = 1 << 20


def end_of(path: Path, size_bytes: int) -> bytes:
    """A file's last bytes, or none if it cannot be read."""
    tail = Tail(path)
    tail.skip_to_last(size_bytes)
    return b"".join(tail.chunks())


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
                self.offset, self._unfinished = 0, b""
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
        try:
            start = self.path.stat().st_size - size_bytes
        except OSError:
            return False
        skipped = start > self.offset
        self.offset = max(self.offset, start)
        return skipped
