"""A log, or a backup of one, that is held open, so that it can be read whatever becomes of its name."""

import gzip
import os
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

_CHUNK_BYTES = 1 << 20
_MARK_BYTES = 1024
_MAX_UNPACKED_BYTES = 2_000_000_000


class OpenFile:
    def __init__(self, path: Path, *, is_packed: bool = False) -> None:
        self.path = path
        status = path.stat()
        self._descriptor = _unpacked(path) if is_packed else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        status = status if is_packed else os.fstat(self._descriptor)
        self.inode = None if is_packed else status.st_ino
        """A packed file is not held open, so its inode may go to another."""
        self.offset = 0
        self.mark = b""
        """The bytes just before the offset. A file that has others there is not the one that was read."""
        self.unfinished = b""
        self.changed_ns = status.st_mtime_ns
        """When it had last been written to, as of the last look."""

    def skip_to_last(self, size_bytes: int) -> None:
        self.skip_to(max((os.fstat(self._descriptor).st_size - size_bytes) // 2 * 2, self.offset))

    def skip_to(self, offset: int) -> None:
        self.offset = offset
        self.mark = os.pread(
            self._descriptor, min(self.offset, _MARK_BYTES), max(self.offset - _MARK_BYTES, 0)
        )

    def holds(self, mark: bytes, offset: int) -> bool:
        return os.pread(self._descriptor, len(mark), offset - len(mark)) == mark

    def end(self) -> tuple[bytes, int]:
        """Its last bytes and its size, by which a copy of it is known."""
        size = os.fstat(self._descriptor).st_size
        return os.pread(self._descriptor, min(size, _MARK_BYTES), max(size - _MARK_BYTES, 0)), size

    def chunks(self) -> Iterator[bytes]:
        """What it had gained when this was called, so that a fast writer cannot keep it going."""
        status = os.fstat(self._descriptor)
        size = status.st_size
        while self.offset < size:
            # Read together with the mark, as the file may be truncated at any moment.
            start = self.offset - len(self.mark)
            data = os.pread(self._descriptor, min(len(self.mark) + _CHUNK_BYTES, size - start), start)
            if not data.startswith(self.mark) or len(data) == len(self.mark):
                return
            # A writer that keeps its place in a truncated file leaves a hole before it.
            chunk = data[len(self.mark) :] if self.mark.strip(b"\0") else data.lstrip(b"\0")
            self.offset = start + len(data)
            self.mark = data[-_MARK_BYTES:]
            self.changed_ns = status.st_mtime_ns
            yield chunk

    def whole_lines(self) -> Iterator[bytes]:
        for chunk in self.chunks():
            lines, newline, unfinished = (self.unfinished + chunk).rpartition(b"\n")
            self.unfinished = unfinished[-_CHUNK_BYTES:]
            yield lines + newline

    def close(self) -> None:
        os.close(self._descriptor)


def _unpacked(path: Path) -> int:
    """The descriptor of a temporary file. Raises OSError for gzip that is damaged, or not all there yet."""
    with gzip.open(path) as packed, tempfile.TemporaryFile() as plain:
        try:
            while plain.tell() <= _MAX_UNPACKED_BYTES and (chunk := packed.read(_CHUNK_BYTES)):
                plain.write(chunk)
        except (EOFError, zlib.error) as error:
            raise OSError(f"{path} cannot be unpacked.") from error
        if packed.mtime is None or plain.tell() > _MAX_UNPACKED_BYTES:
            raise OSError(f"{path} is empty, or too large.")
        plain.flush()
        return os.dup(plain.fileno())
