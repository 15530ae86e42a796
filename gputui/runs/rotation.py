"""Reading a log that grows, and that may be rotated meanwhile.

- Renamed: the old file stays open and is read to its end, and later too, as its writer may not have reopened
  it yet. Files that came and went between two looks, such as LOG.2 and LOG.1, are read in turn.
- Copied and truncated: what was not read yet is taken from the copy beside it.
- Replaced by a longer version of itself: it is read on from the same place.
- Overwritten: it is read from its start.
"""

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CHUNK_BYTES = 1 << 20
_MARK_BYTES = 1024
_MOST_OLD_FILES = 16
_MOST_COPIES = 5
_TRIES = 20

_Listing = dict[Path, tuple[int, int]]
"""The inode and the time of the last change of each file."""


class _OpenFile:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.inode = os.fstat(self._descriptor).st_ino
        self.offset = 0
        self.mark = b""
        """The bytes just before the offset. A file that has others there is not the one that was read."""
        self.unfinished = b""
        self.changed_ns = 0
        """When it had last been written to, as of the last look."""

    def skip_to_last(self, size_bytes: int) -> None:
        self.offset = max(os.fstat(self._descriptor).st_size - size_bytes, 0) // 2 * 2
        self.mark = os.pread(
            self._descriptor, min(self.offset, _MARK_BYTES), max(self.offset - _MARK_BYTES, 0)
        )

    def holds(self, mark: bytes, offset: int) -> bool:
        return os.pread(self._descriptor, len(mark), offset - len(mark)) == mark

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
            self.offset, self.mark = start + len(data), data[-_MARK_BYTES:]
            self.changed_ns = status.st_mtime_ns
            yield chunk

    def whole_lines(self) -> Iterator[bytes]:
        for chunk in self.chunks():
            lines, newline, unfinished = (self.unfinished + chunk).rpartition(b"\n")
            self.unfinished = unfinished[-_CHUNK_BYTES:]
            yield lines + newline

    def close(self) -> None:
        os.close(self._descriptor)


class RotatingTail:
    def __init__(self, path: Path, backlog_bytes: int | None = None) -> None:
        """With `backlog_bytes`, it skips all but so much of what the file holds now."""
        self.overwrites = 0
        """How often the file was truncated with no copy in sight. Unread lines may have gone with it."""
        self._path = path
        self._file: _OpenFile | None = None
        self._old_files: list[_OpenFile] = []
        self._backups = self._list_backups()
        self._is_mid_line = False
        with suppress(OSError):
            self._file = _OpenFile(path)
            if backlog_bytes is not None:
                self._file.skip_to_last(backlog_bytes)

    def chunks(self, *, is_last: bool = False) -> Iterator[bytes]:
        """What is new. A file that is missing or unreadable for now is tried again next time."""
        with suppress(OSError):
            for chunk in filter(None, self._new_chunks(is_last)):
                self._is_mid_line = not chunk.endswith((b"\n", b"\n\0"))
                yield chunk

    def close(self) -> None:
        for file in filter(None, [self._file, *self._old_files]):
            file.close()

    def _new_chunks(self, is_last: bool) -> Iterator[bytes]:
        for old in self._old_files if is_last or not self._is_mid_line else []:
            for lines in filter(None, old.whole_lines()):
                yield from self._on_a_new_line(lines)
            if is_last and old.unfinished:
                yield from self._on_a_new_line(old.unfinished + b"\n")
        if self._file is None:
            self._file = _OpenFile(self._path)
        if not self._file.holds(self._file.mark, self._file.offset):
            yield from self._after_truncation(self._file)
        yield from self._file.chunks()
        if self._path.stat().st_ino != self._file.inode:
            yield from self._after_renaming(self._file)

    def _on_a_new_line(self, data: bytes) -> Iterator[bytes]:
        if self._is_mid_line:
            yield b"\n"
        yield data

    def _after_truncation(self, file: _OpenFile) -> Iterator[bytes]:
        rest = self._rest_of_the_copy(file)
        file.offset, file.mark, self._backups = 0, b"", self._list_backups()
        if rest is None:
            self.overwrites += 1
            yield from self._on_a_new_line(b"")
        else:
            yield from rest

    def _rest_of_the_copy(self, file: _OpenFile) -> list[bytes] | None:
        stem = self._path.name.partition(".")[0]
        beside = self._list(re.compile(f"{re.escape(stem)}.*"))
        # An older copy may start with the same lines.
        recent = [path for path, (_, changed_ns) in beside.items() if changed_ns >= file.changed_ns]
        for path in sorted(recent, key=lambda path: -beside[path][1])[:_MOST_COPIES]:
            opener = gzip.open if path.suffix == ".gz" else open
            with suppress(OSError, EOFError, zlib.error), opener(path, "rb") as copy:
                copy.seek(file.offset - len(file.mark))
                if copy.read(len(file.mark)) == file.mark:
                    return [copy.read(256 * _CHUNK_BYTES)]
        return None

    def _after_renaming(self, old: _OpenFile) -> Iterator[bytes]:
        if not (successors := self._open_successors(old)):
            return
        first = successors[0]
        if old.mark and first.holds(old.mark, old.offset):
            first.offset, first.mark = old.offset, old.mark
            old.close()
        else:
            successors.insert(0, old)
        *between, self._file = successors
        for file in between:
            self._old_files.append(file)
            yield from file.chunks()
            yield from self._on_a_new_line(b"")
        while len(self._old_files) > _MOST_OLD_FILES:
            self._old_files.pop(0).close()
        yield from self._file.chunks()

    def _open_successors(self, old: _OpenFile) -> list[_OpenFile]:
        """The files that have had the log's name since, oldest first. None while the new one is empty."""
        held = {file.inode for file in (old, *self._old_files)}
        for _ in range(_TRIES):
            backups, opened = self._list_backups(), []
            known = set(self._backups.values())
            missed = [path for path, key in backups.items() if key not in known and key[0] not in held]
            # Of those that changed in one tick of the clock, LOG.2 is older than LOG.1.
            missed.sort(key=lambda path: (backups[path][1], -_backup_number(path)))
            if not (missed or self._path.stat().st_size):
                return []
            with suppress(OSError):
                for path in (*missed, self._path):
                    opened.append(_OpenFile(path))
                inodes = [*(backups[path][0] for path in missed), self._path.stat().st_ino]
                if [file.inode for file in opened] == inodes and self._list_backups() == backups:
                    self._backups = backups
                    return opened
            for file in opened:  # It was rotated again meanwhile.
                file.close()
        return []

    def _list_backups(self) -> _Listing:
        return self._list(re.compile(rf"{re.escape(self._path.name)}[._-]\d[\d._-]*"))

    def _list(self, name: re.Pattern[str]) -> _Listing:
        listing = {}
        with suppress(OSError):
            for path in self._path.parent.iterdir():
                if name.fullmatch(path.name) and path != self._path and path.is_file():
                    with suppress(OSError):
                        status = path.stat()
                        listing[path] = status.st_ino, status.st_mtime_ns
        return listing


def _backup_number(path: Path) -> int:
    return int(path.suffix[1:]) if path.suffix[1:].isdigit() else 0
