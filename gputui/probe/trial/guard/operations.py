"""`open` and the file functions of `os`, done on a trial's overlay."""

from __future__ import annotations

import errno
import os
import posix
import stat
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from gputui.probe.trial.guard.overlay import Overlay, builtin_open, os_error, rename_in_place

if TYPE_CHECKING:
    from _typeshed import StrOrBytesPath


WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def keeps_content(flags: int) -> bool:
    """Whether a file that is there, and is opened with these flags, may well stay as it is."""
    return not flags & (os.O_TRUNC | os.O_EXCL)


def _is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def _is_the_same_file(path: StrOrBytesPath, other: str) -> bool:
    try:
        return os.path.samestat(posix.stat(path), posix.stat(other))
    except OSError:
        return False


class Operations:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def _path_to_read(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        if not _is_path(path):
            return path
        backing = self._overlay.backing_path(self._overlay.name_of(path, dir_fd, follow=follow))
        return os.fsencode(backing) if isinstance(path, bytes) else backing

    def path_to_open(self, path: Any, flags: int, dir_fd: int | None = None) -> Any:
        if not (_is_path(path) and flags & WRITING_FLAGS):
            return self._path_to_read(path, dir_fd, not flags & os.O_NOFOLLOW)
        name = self._overlay.name_of(path, dir_fd)
        if flags & os.O_EXCL and flags & os.O_CREAT and self._overlay.mode(name):
            raise os_error(errno.EEXIST, path)
        if keeps_content(flags):
            return self._overlay.path_to_update(name)
        return self._overlay.path_to_write(name, keep=not flags & os.O_TRUNC)

    def open_file(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if not _is_path(file) or options.get("opener") or len(arguments) > 5:
            return builtin_open(file, mode, *arguments, **options)  # An opener goes through os.open.

        def opener(path: StrOrBytesPath, flags: int) -> int:
            return self.open_descriptor(path, flags, 0o666)

        # With an opener, the file keeps the name that the script gave it.
        return builtin_open(file, mode, *arguments, **{**options, "opener": opener})

    def open_descriptor(
        self, path: StrOrBytesPath, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        try:
            return posix.open(self.path_to_open(path, flags, dir_fd), flags, mode, dir_fd=dir_fd)
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def query(self, function: str, path: Any, *arguments: Any, **options: Any) -> Any:
        """Calls a function of posix that only reads, such as `stat`."""
        follow = options.get("follow_symlinks", function not in ("lstat", "readlink"))
        try:
            backing = self._path_to_read(path, options.get("dir_fd"), follow) if path != "" else path
            return getattr(posix, function)(backing, *arguments, **options)
        except OSError as error:
            error.filename = path
            raise

    def modify(self, function: str, path: Any, *arguments: Any, **options: Any) -> Any:
        """Calls one that changes a file, such as `chmod`, on the overlay's copy."""
        if _is_path(path):
            follow = options.get("follow_symlinks", True)
            name = self._overlay.name_of(path, options.get("dir_fd"), follow=follow)
            path = self._overlay.path_to_write(name, keep=True)
        return getattr(posix, function)(path, *arguments, **options)

    def _changed_entries(self, path: Any) -> list[Any] | None:
        """What a folder holds, or None if the real functions would say the same."""
        overlay = self._overlay
        name = overlay.name_of(".", path) if isinstance(path, int) else overlay.name_of(path)
        if overlay.has_changed(name):
            entries = overlay.entries(name)
        elif _is_the_same_file(path, backing := overlay.backing_path(name)):
            return None
        else:
            entries = posix.listdir(backing)
        return [os.fsencode(entry) for entry in entries] if isinstance(path, bytes) else list(entries)

    def listdir(self, path: Any = None) -> Any:
        entries = self._changed_entries("." if path is None else path)
        return posix.listdir(path) if entries is None else entries

    def scandir(self, path: Any = None) -> Any:
        path = "." if path is None else path
        entries = self._changed_entries(path)
        return posix.scandir(path) if entries is None else Listing(path, entries)

    def _path_to_create(self, path: StrOrBytesPath, dir_fd: int | None) -> str:
        name = self._overlay.name_of(path, dir_fd, follow=False)
        if self._overlay.mode(name):
            raise os_error(errno.EEXIST, path)
        return self._overlay.path_to_write(name, keep=False)

    def mkdir(self, path: StrOrBytesPath, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        posix.mkdir(self._path_to_create(path, dir_fd), mode)

    def symlink(
        self,
        src: StrOrBytesPath,
        dst: StrOrBytesPath,
        target_is_directory: bool = False,
        *,
        dir_fd: int | None = None,
    ) -> None:
        posix.symlink(src, self._path_to_create(dst, dir_fd))

    def link(
        self,
        src: StrOrBytesPath,
        dst: StrOrBytesPath,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        **_: object,
    ) -> None:
        # To a copy, or a write through the link would reach the user's file.
        source = self._overlay.path_to_write(self._overlay.name_of(src, src_dir_fd), keep=True)
        posix.link(source, self._path_to_create(dst, dst_dir_fd))

    def _existing(self, path: StrOrBytesPath, dir_fd: int | None) -> tuple[str, bool]:
        """Its name, and whether it is a folder."""
        name = self._overlay.name_of(path, dir_fd, follow=False)
        if not (mode := self._overlay.mode(name)):
            raise os_error(errno.ENOENT, path)
        return name, stat.S_ISDIR(mode)

    def remove(self, path: StrOrBytesPath, *, dir_fd: int | None = None) -> None:
        name, is_folder = self._existing(path, dir_fd)
        if is_folder:
            raise os_error(errno.EISDIR, path)
        (posix.unlink if self._overlay.is_passthrough(name) else self._overlay.remove)(name)

    def rmdir(self, path: StrOrBytesPath, *, dir_fd: int | None = None) -> None:
        name, is_folder = self._existing(path, dir_fd)
        if not is_folder or self._overlay.entries(name):
            raise os_error(errno.ENOTEMPTY if is_folder else errno.ENOTDIR, path)
        (posix.rmdir if self._overlay.is_passthrough(name) else self._overlay.remove)(name)

    def rename(
        self,
        src: StrOrBytesPath,
        dst: StrOrBytesPath,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
    ) -> None:
        overlay = self._overlay
        source, is_folder = self._existing(src, src_dir_fd)
        target = overlay.name_of(dst, dst_dir_fd, follow=False)
        if (
            overlay.is_passthrough(source)
            and overlay.is_passthrough(target)
            and rename_in_place(source, target)
        ):
            return
        if target.startswith(source + "/"):
            raise os_error(errno.EINVAL, src)
        if target != source:
            if is_folder and overlay.mode(target):
                self.rmdir(target)
            elif stat.S_ISDIR(overlay.mode(target)):
                raise os_error(errno.EISDIR, dst)
            overlay.move(source, target)

    def chdir(self, path: Any) -> None:
        posix.chdir(self._path_to_read(path))


class ListedEntry:
    """Stands in for an os.DirEntry, which cannot be made. It asks os, and so sees the overlay."""

    def __init__(self, folder: Any, name: Any) -> None:
        is_descriptor = isinstance(folder, int)
        self.name = name
        self.path = name if is_descriptor else os.path.join(folder, name)
        self._dir_fd = folder if is_descriptor else None

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._dir_fd, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._mode(False))

    def is_junction(self) -> bool:
        return False

    def _mode(self, follow: bool) -> int:
        try:
            return self.stat(follow_symlinks=follow).st_mode
        except OSError:
            return 0


class Listing:
    """What `os.scandir` gives for a folder that a trial has changed."""

    def __init__(self, folder: Any, names: Iterable[Any]) -> None:
        self._entries = iter([ListedEntry(folder, name) for name in names])

    def __iter__(self) -> Listing:
        return self

    def __next__(self) -> ListedEntry:
        return next(self._entries)

    def __enter__(self) -> Listing:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter([])
