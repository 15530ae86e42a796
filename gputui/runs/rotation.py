"""Reading a log that grows, and that may be rotated meanwhile.

- Renamed: the old file stays open and is read to its end, and later too, as its writer may not have reopened
  it yet. Files that came and went between two looks, such as LOG.2.gz and LOG.1, are read in turn.
- Copied and truncated: what was not read yet is taken from the copy beside it, and from any later copies.
- Replaced by a longer version of itself: it is read on from the same place.
- Overwritten: it is read from its start.

Backups are removed oldest first. So while the file that was being read is among them, none since is missing.
"""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from gputui.runs.open_file import OpenFile

_MAX_OLD_FILES = 16
_MAX_OTHER_COPIES = 5
_MAX_ENDS = 1_000
_TRIES = 20
_MAX_RETRIES = 25
"""A backup that cannot be read may be being packed, so it is tried again so often."""

_Listing = dict[Path, tuple[int, int]]
"""The inode and the time of the last change of each file."""


class RotatingTail:
    def __init__(self, path: Path, backlog_bytes: int | None = None, offset: int = 0) -> None:
        """It starts at `offset`, but with `backlog_bytes` skips all but so much of what is there now."""
        self.overwrites = 0
        """How often the file was truncated with no copy in sight."""
        self.may_have_lost_lines = False
        self._path = path
        self._file: OpenFile | None = None
        self._old_files: list[OpenFile] = []
        self._ends: deque[tuple[bytes, int]] = deque(maxlen=_MAX_ENDS)
        """Those of the backups that have been read, which may turn up again packed."""
        name, stem, suffix = map(re.escape, (path.name, path.stem, path.suffix))
        # The second form is loguru's. With any number there, it could be another rank's log.
        self._backup_name = re.compile(
            rf"({name}[._-]\d[\d._-]*|{stem}\.\d{{4}}-\d\d-\d\d[\d._-]*{suffix})(\.gz)?"
        )
        self._backups = self._list(self._backup_name)
        self._is_mid_line = False
        self._retries = 0
        with suppress(OSError):
            self._file = OpenFile(path)
            self._file.skip_to(offset)
            if backlog_bytes is not None:
                self._file.skip_to_last(backlog_bytes)

    def chunks(self, *, is_last: bool = False) -> Iterator[bytes]:
        """What is new. A file that is missing or unreadable for now is tried again next time."""
        if is_last:
            self._retries = _MAX_RETRIES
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
        file = self._file = self._file or OpenFile(self._path)
        if not file.mark or not file.holds(file.mark, file.offset):
            yield from self._from_the_start(file)
        if file.mark or not self._is_at_its_path(file):
            yield from file.chunks()
        if not self._is_at_its_path(file):
            yield from self._after_renaming(file)

    def _is_at_its_path(self, file: OpenFile) -> bool:
        try:
            return self._path.stat().st_ino == file.inode
        except FileNotFoundError:
            return False

    def _on_a_new_line(self, data: bytes) -> Iterator[bytes]:
        if self._is_mid_line:
            yield b"\n"
        yield data

    def _from_the_start(self, file: OpenFile) -> Iterator[bytes]:
        """Reads the copies of a file that was truncated or empty, and then its own first chunk."""
        name = re.compile(f"{re.escape(self._path.name.partition('.')[0])}.*")
        for _ in range(_TRIES):
            with ExitStack() as stack:
                listing = self._list(name if file.mark else self._backup_name)
                if not (file.mark or self._is_at_its_path(file)):
                    return
                try:
                    copies = self._open_new(listing, file, stack)
                    start = stack.enter_context(closing(OpenFile(self._path)))
                except FileNotFoundError:
                    continue
                first_chunk = next(start.chunks(), b"") if start.inode == file.inode else b""
                # One that the file still holds has been made, but the file not truncated yet.
                early = [copy.path for copy in copies if file.holds(*copy.end())]
                copies = [copy for copy in copies if copy.path not in early]
                if self._list(self._backup_name) != self._backups_in(listing):
                    continue
                yield from self._unread_in(copies, file)
                file.offset, file.mark = (start.offset, start.mark) if start.inode == file.inode else (0, b"")
                self._backups = {path: key for path, key in listing.items() if path not in early}
                self._retries = 0
                yield first_chunk
                return
        self._wait_or_give_up()
        file.offset = 0
        file.mark = b""

    def _unread_in(self, copies: list[OpenFile], file: OpenFile) -> Iterator[bytes]:
        if file.mark:
            own = [copy for copy in copies if copy.holds(file.mark, file.offset)]
            if own:
                own[-1].offset = file.offset
                own[-1].mark = file.mark
                yield from own[-1].chunks()
                self._ends.append(own[-1].end())
                copies = copies[copies.index(own[-1]) + 1 :]
            else:
                self.overwrites += 1
                self.may_have_lost_lines = True
                yield from self._on_a_new_line(b"")
        for copy in copies:
            if self._backup_name.fullmatch(copy.path.name):
                yield from copy.chunks()
                self._ends.append(copy.end())

    def _after_renaming(self, old: OpenFile) -> Iterator[bytes]:
        if not (successors := self._open_successors(old)):
            return
        first = successors[0]
        if old.mark and first.holds(old.mark, old.offset):
            first.offset = old.offset
            first.mark = old.mark
            old.close()
        else:
            successors.insert(0, old)
        *between, self._file = successors
        for file in between:
            self._old_files.append(file)
            yield from file.chunks()
            yield from self._on_a_new_line(b"")
            self._ends.append(file.end())
        while len(self._old_files) > _MAX_OLD_FILES:
            self._old_files.pop(0).close()
        yield from self._file.chunks()

    def _open_successors(self, old: OpenFile) -> list[OpenFile]:
        """The files that have had the log's name since, oldest first. None while the new one is empty."""
        for _ in range(_TRIES):
            with ExitStack() as stack:
                listing = self._list(self._backup_name)
                try:
                    backups = self._open_new(listing, old, stack)
                    new = stack.enter_context(closing(OpenFile(self._path)))
                except FileNotFoundError:
                    continue
                if self._list(self._backup_name) != listing:  # It was rotated again meanwhile.
                    continue
                is_kept = any(inode == old.inode for inode, _ in listing.values())
                is_kept = is_kept or any(backup.end() == old.end() for backup in backups)
                missed = [
                    backup for backup in backups if not old.holds(*backup.end()) and backup.end() != new.end()
                ]
                if not (missed or new.end()[1]):
                    return []
                if not is_kept and (missed or not new.holds(old.mark, old.offset)):
                    self.may_have_lost_lines = True
                for backup in set(backups) - set(missed):
                    backup.close()
                stack.pop_all()
                self._backups = listing
                self._retries = 0
                return [*missed, new]
        if self._path.exists() and self._retries >= _MAX_RETRIES:
            self.may_have_lost_lines = True
        return []

    def _open_new(self, listing: _Listing, file: OpenFile, stack: ExitStack) -> list[OpenFile]:
        """The listed files that may have lines of `file`, or later ones, oldest first."""
        known, held = set(self._backups.values()), {held_file.inode for held_file in (file, *self._old_files)}
        is_renamed = not self._is_at_its_path(file)
        paths = [
            path
            for path, (inode, changed_ns) in listing.items()
            if (inode, changed_ns) not in known and inode not in held
            # A renamed file may still be written to, so that its time says nothing.
            if changed_ns >= file.changed_ns or (is_renamed and path.suffix != ".gz")
            if not (path.suffix == ".gz" and path.with_suffix("") in listing)  # It is being packed.
        ]
        # Of those that changed in one tick of the clock, LOG.2 is older than LOG.1.
        paths.sort(key=lambda path: (listing[path][1], _order_of(path)))
        others = [path for path in paths if not self._backup_name.fullmatch(path.name)]
        read_ends = {*self._ends, *(old.end() for old in self._old_files)}
        opened = []
        for path in (path for path in paths if path not in others[:-_MAX_OTHER_COPIES]):
            try:
                backup = OpenFile(path, is_packed=path.suffix == ".gz")
            except FileNotFoundError:
                raise
            except OSError:
                if path not in others:
                    self._wait_or_give_up()
                continue
            if backup.end() in read_ends:
                backup.close()
            else:
                opened.append(stack.enter_context(closing(backup)))
        return opened

    def _wait_or_give_up(self) -> None:
        """Ends this look with OSError, unless that has been done too often."""
        self._retries += 1
        if self._retries <= _MAX_RETRIES:
            raise OSError(f"The backups of {self._path} cannot be read now.")
        self.may_have_lost_lines = True

    def _backups_in(self, listing: _Listing) -> _Listing:
        return {path: key for path, key in listing.items() if self._backup_name.fullmatch(path.name)}

    def _list(self, name: re.Pattern[str]) -> _Listing:
        listing = {}
        with suppress(OSError):
            for path in self._path.parent.iterdir():
                if name.fullmatch(path.name) and path != self._path and path.is_file():
                    with suppress(OSError):
                        status = path.stat()
                        listing[path] = status.st_ino, status.st_mtime_ns
        return listing


def _order_of(path: Path) -> tuple[int, str]:
    number = path.name.removesuffix(".gz").rpartition(".")[2]
    return -int(number) if number.isdecimal() else 0, path.name
