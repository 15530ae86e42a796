"""The operations of `os` and `open`, done on the overlay."""

from __future__ import annotations

import errno
import io
import os
import posix
import stat
from typing import Any

from gputui.probe.trial.guard.listing import Listing
from gputui.probe.trial.guard.overlay import Overlay, failure, rename_in_place

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_open = io.open


def may_stay_as_it_is(flags: int) -> bool:
    """Whether a file that is there, and is opened with these flags, may well stay as it is."""
    return not flags & (os.O_TRUNC | os.O_EXCL)


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def _is_the_same_file(path: Any, other: str) -> bool:
    try:
        return os.path.samestat(posix.stat(path), posix.stat(other))
    except OSError:
        return False


class Operations:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def _to_read(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        if not _is_path(path):
            return path
        place = self._overlay.place_of(self._overlay.name_of(path, dir_fd, follow=follow))
        return os.fsencode(place) if isinstance(path, bytes) else place

    def place_to_open(self, path: Any, flags: int, dir_fd: int | None = None) -> Any:
        if not (_is_path(path) and flags & WRITING_FLAGS):
            return self._to_read(path, dir_fd, not flags & os.O_NOFOLLOW)
        name = self._overlay.name_of(path, dir_fd)
        if flags & os.O_EXCL and flags & os.O_CREAT and self._overlay.mode(name):
            raise failure(errno.EEXIST, path)
        if may_stay_as_it_is(flags):
            return self._overlay.place_to_update(name)
        return self._overlay.place_to_write(name, keep=not flags & os.O_TRUNC)

    def open_file(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if not _is_path(file) or options.get("opener") or len(arguments) > 5:
            return _open(file, mode, *arguments, **options)  # An opener goes through os.open.

        def opener(path: Any, flags: int) -> int:
            return self.open_descriptor(path, flags, 0o666)

        # With an opener, the file keeps the name that the script gave it.
        return _open(file, mode, *arguments, **{**options, "opener": opener})

    def open_descriptor(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        try:
            return posix.open(self.place_to_open(path, flags, dir_fd), flags, mode, dir_fd=dir_fd)
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def look(self, function: str, path: Any, *arguments: Any, **options: Any) -> Any:
        follow = options.get("follow_symlinks", function not in ("lstat", "readlink"))
        try:
            place = self._to_read(path, options.get("dir_fd"), follow) if path != "" else path
            return getattr(posix, function)(place, *arguments, **options)
        except OSError as error:
            error.filename = path
            raise

    def change(self, function: str, path: Any, *arguments: Any, **options: Any) -> Any:
        if _is_path(path):
            follow = options.get("follow_symlinks", True)
            name = self._overlay.name_of(path, options.get("dir_fd"), follow=follow)
            path = self._overlay.place_to_write(name, keep=True)
        return getattr(posix, function)(path, *arguments, **options)

    def _changed_entries(self, path: Any) -> list[Any] | None:
        """What a folder holds, or None if the real functions would say the same."""
        overlay = self._overlay
        name = overlay.name_of(".", path) if isinstance(path, int) else overlay.name_of(path)
        if overlay.has_changed(name):
            entries = overlay.entries(name)
        elif _is_the_same_file(path, place := overlay.place_of(name)):
            return None
        else:
            entries = posix.listdir(place)
        return [os.fsencode(entry) for entry in entries] if isinstance(path, bytes) else list(entries)

    def listdir(self, path: Any = None) -> Any:
        entries = self._changed_entries("." if path is None else path)
        return posix.listdir(path) if entries is None else entries

    def scandir(self, path: Any = None) -> Any:
        path = "." if path is None else path
        entries = self._changed_entries(path)
        return posix.scandir(path) if entries is None else Listing(path, entries)

    def _to_make(self, path: Any, dir_fd: int | None) -> str:
        name = self._overlay.name_of(path, dir_fd, follow=False)
        if self._overlay.mode(name):
            raise failure(errno.EEXIST, path)
        return self._overlay.place_to_write(name, keep=False)

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        posix.mkdir(self._to_make(path, dir_fd), mode)

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: Any = None) -> None:
        posix.symlink(src, self._to_make(dst, dir_fd))

    def link(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **_: Any) -> None:
        # To a copy, or a write through the link would reach the user's file.
        source = self._overlay.place_to_write(self._overlay.name_of(src, src_dir_fd), keep=True)
        posix.link(source, self._to_make(dst, dst_dir_fd))

    def _existing(self, path: Any, dir_fd: int | None) -> tuple[str, bool]:
        """Its name, and whether it is a folder."""
        name = self._overlay.name_of(path, dir_fd, follow=False)
        if not (mode := self._overlay.mode(name)):
            raise failure(errno.ENOENT, path)
        return name, stat.S_ISDIR(mode)

    def remove(self, path: Any, *, dir_fd: int | None = None) -> None:
        name, is_folder = self._existing(path, dir_fd)
        if is_folder:
            raise failure(errno.EISDIR, path)
        (posix.unlink if self._overlay.is_shared(name) else self._overlay.remove)(name)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        name, is_folder = self._existing(path, dir_fd)
        if not is_folder or self._overlay.entries(name):
            raise failure(errno.ENOTEMPTY if is_folder else errno.ENOTDIR, path)
        (posix.rmdir if self._overlay.is_shared(name) else self._overlay.remove)(name)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        overlay = self._overlay
        source, is_folder = self._existing(src, src_dir_fd)
        target = overlay.name_of(dst, dst_dir_fd, follow=False)
        if overlay.is_shared(source) and overlay.is_shared(target) and rename_in_place(source, target):
            return
        if target.startswith(source + "/"):
            raise failure(errno.EINVAL, src)
        if target != source:
            if is_folder and overlay.mode(target):
                self.rmdir(target)
            elif stat.S_ISDIR(overlay.mode(target)):
                raise failure(errno.EISDIR, dst)
            overlay.move(source, target)

    def chdir(self, path: Any) -> None:
        posix.chdir(self._to_read(path))
