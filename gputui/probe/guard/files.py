"""Python's file functions, made to work on the overlay. An audit hook refuses the writes that go around."""

from __future__ import annotations

import builtins
import errno
import functools
import io
import os
import posix
import stat
import sys
import tempfile
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from gputui.probe.guard.listing import Listing
from gputui.probe.guard.overlay import Overlay, failure, mode_of

_open = io.open
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CHANGED_PATHS = {
    "open": (0,),
    "os.mkdir": (0,),
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.rename": (0, 1),
    "os.truncate": (0,),
}
"""The audit events that can change a file, and which of their arguments are paths."""


def redirect(overlay: Overlay, temporary: str) -> None:
    """Replaces the functions, for good. Temporary files go to a folder that is removed with the trial."""
    os.makedirs(temporary, exist_ok=True)
    files = _Files(overlay)
    replacements: dict[str, Callable[..., Any]] = {
        "open": files.open_descriptor,
        "listdir": files.listdir,
        "scandir": files.scandir,
        "mkdir": files.mkdir,
        "remove": files.remove,
        "unlink": files.remove,
        "rmdir": files.rmdir,
        "rename": files.rename,
        "replace": files.rename,
        "symlink": files.symlink,
        "link": files.link,
        "chdir": files.chdir,
        "getcwd": lambda: overlay.as_seen(posix.getcwd()),
    }
    for name in ("stat", "lstat", "readlink", "access", "statvfs", "listxattr", "getxattr"):
        replacements[name] = functools.partial(files.look, name)
    for name in ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "mkfifo"):
        replacements[name] = functools.partial(files.change, name)
    stand_ins: dict[Any, _StandIn] = {_open: _StandIn(io, "open", files.open_file)}
    builtins.open = stand_ins[_open]
    for name, replacement in replacements.items():
        if original := getattr(os, name, None):
            stand_ins[original] = _StandIn(os, name, replacement)
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in able:
                    able.add(stand_ins[original])
    _put_temporary_files_in(temporary)
    _replace_the_kept_ones(stand_ins)

    # It runs at every id(), and so at every hash of a tensor. A bound method would cost seven times as much.
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _CHANGED_PATHS:
            files.refuse_a_real_write(event, arguments)

    sys.addaudithook(audit)


class _StandIn:
    """It takes a builtin's place. Like that, it is pickled by its name and does not become a method."""

    def __init__(self, module: ModuleType, name: str, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, getattr(module, name))
        self._function, self._name, self.__module__ = function, name, module.__name__
        setattr(module, name, self)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._function(*arguments, **options)

    def __reduce__(self) -> str:
        return self._name


def _replace_the_kept_ones(stand_ins: dict[Any, _StandIn]) -> None:
    """Patches classes that took the real functions earlier, as when a .pth file imports their module."""
    for module, name in (("pathlib", "_NormalAccessor"), ("tempfile", "_TemporaryFileCloser")):
        owner = getattr(sys.modules.get(module), name, None)
        for key, member in list(vars(owner).items()) if owner else ():
            if isinstance(member, BuiltinFunctionType):
                setattr(owner, key, stand_ins.get(member, member))
            elif isinstance(member, FunctionType) and member.__defaults__:
                member.__defaults__ = tuple(stand_ins.get(one, one) for one in member.__defaults__)


def _put_temporary_files_in(folder: str) -> None:
    """Compiled libraries write to them too, so they must be real. `gettempdir` stays, as caches lie there."""
    sanitize, usual = vars(tempfile)["_sanitize_params"], tempfile.gettempdir()

    def sanitize_params(prefix: Any, suffix: Any, dir: Any) -> Any:
        prefix, suffix, dir, kind = sanitize(prefix, suffix, dir)
        return prefix, suffix, folder if dir == usual else dir, kind

    vars(tempfile)["_sanitize_params"] = sanitize_params


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def _is_the_same_file(path: Any, other: str) -> bool:
    try:
        return os.path.samestat(posix.stat(path), posix.stat(other))
    except OSError:
        return False


class _Files:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def _to_read(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        if not _is_path(path):
            return path
        place = self._overlay.place_of(self._overlay.name_of(path, dir_fd, follow=follow))
        return os.fsencode(place) if isinstance(path, bytes) else place

    def _to_open(self, path: Any, flags: int, dir_fd: int | None = None) -> Any:
        if not (_is_path(path) and flags & _WRITING_FLAGS):
            return self._to_read(path, dir_fd, not flags & os.O_NOFOLLOW)
        name = self._overlay.name_of(path, dir_fd)
        if flags & os.O_EXCL and flags & os.O_CREAT and self._overlay.mode(name):
            raise failure(errno.EEXIST, path)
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
            return posix.open(self._to_open(path, flags, dir_fd), flags, mode, dir_fd=dir_fd)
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
        if overlay.is_shared(source) and overlay.is_shared(target):
            posix.replace(source, target)
        elif target.startswith(source + "/"):
            raise failure(errno.EINVAL, src)
        elif target != source:
            if is_folder and overlay.mode(target):
                self.rmdir(target)
            elif stat.S_ISDIR(overlay.mode(target)):
                raise failure(errno.EISDIR, dst)
            overlay.move(source, target)

    def chdir(self, path: Any) -> None:
        posix.chdir(self._to_read(path))

    def refuse_a_real_write(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Stops a write that goes around the functions above, as io.FileIO and bytecode files do."""
        if event == "open" and not arguments[2] & _WRITING_FLAGS:
            return
        # `open` tells of the path before it asks its opener, whose own call then comes here with no mode.
        if event == "open" and arguments[1] and sys._getframe(2).f_code is _Files.open_file.__code__:
            return
        for path in (arguments[index] for index in _CHANGED_PATHS[event]):
            if _is_path(path) and not self._may_really_change(os.fsdecode(path), is_folder="dir" in event):
                raise PermissionError(errno.EACCES, "A trial of gputui's may not change this", path)

    def _may_really_change(self, path: str, *, is_folder: bool) -> bool:
        overlay = self._overlay
        if overlay.as_seen(path) != path or overlay.is_shared(name := overlay.name_of(path)):
            return True
        mode = mode_of(name)
        is_above_a_cache = is_folder and not mode and overlay.has_changed(name)
        return is_above_a_cache or stat.S_ISFIFO(mode)
