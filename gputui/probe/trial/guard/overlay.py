"""A trial's own view of the file system: the real files, with what it has written or deleted laid over them.

The file /a/b that it writes is really FOLDER/written/a/b. If it deletes the real /a/b, the file
FOLDER/deleted/CHECKSUM marks that. If /a/b was a link, the file FOLDER/unlinked/a/b also hides all that it
led to. All of this is on disk, so all of the trial's processes have the same view.

A name here is an absolute path with no symbolic link in its folders, as the trial sees it.
Its backing path is where the file really lies.
"""

from __future__ import annotations

import errno
import fcntl
import io
import os
import posix
import re
import shutil
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha1
from threading import get_ident
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import StrOrBytesPath

builtin_open = io.open
"""As it is before install.py replaces it."""
_DEVICES = ("/dev/", "/proc/", "/sys/")
_LEADS_TO_FILES = re.compile(r"/dev/shm|/proc/[^/]+/(cwd|root)")
_MAX_LINKS = 40
_COPY_BYTES = 1 << 20


def os_error(code: int, path: StrOrBytesPath) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))


def mode_of(real_path: str) -> int:
    """The type and permissions of what really lies at a path, or 0 if nothing does."""
    try:
        return posix.lstat(real_path).st_mode
    except (OSError, ValueError):
        return 0


class Overlay:
    """It calls posix, whose functions stay as they are when those of os are replaced."""

    def __init__(
        self,
        folder: str,
        is_passthrough: Callable[[str], bool],
        is_copied_on_write: Callable[[str], bool] = lambda name: False,
    ) -> None:
        """`is_passthrough` says where it really writes, and `is_copied_on_write` what the kernel sees to."""
        self._is_passthrough, self._is_copied_on_write = is_passthrough, is_copied_on_write
        folder = os.path.realpath(folder)
        self._written, self._deleted = f"{folder}/written", f"{folder}/deleted"
        self._unlinked = f"{folder}/unlinked"
        self._folders: dict[str, str] = {}
        """The names of real folders, by their paths. It saves following the links for each file."""
        for subfolder in (self._written, self._deleted, self._unlinked):
            os.makedirs(subfolder, exist_ok=True)

    # Names

    def name_of(self, path: StrOrBytesPath, dir_fd: int | None = None, *, follow: bool = True) -> str:
        """`follow` says whether a link that the path ends in is followed too."""
        text = os.fsdecode(path)
        if not text:
            raise os_error(errno.ENOENT, path)
        if not text.startswith("/"):
            start = posix.getcwd() if dir_fd is None else path_of(dir_fd)
            text = f"{start}/{text}"
        return self._resolved(self.virtual_path(text), follow, _MAX_LINKS)

    def virtual_path(self, real_path: str) -> str:
        """The path that the trial knows a written file by."""
        return real_path[len(self._written) :] if real_path.startswith(self._written + "/") else real_path

    def _resolved(self, path: str, follow: bool, links_left: int) -> str:
        head, _, last = path.rstrip("/").rpartition("/")
        if not last:
            return "/"
        if is_a_device(path):
            return path
        folder = self._folders.get(head)
        # Any of the trial's processes may have put a link in its place. To do so, it has deleted the folder.
        if folder is None or not self._is_a_real_folder(folder):
            folder = self._resolved(head, True, links_left)
            if folder == os.path.normpath(head) and ".." not in head and self._is_a_real_folder(folder):
                self._folders[head] = folder
        if last in (".", ".."):
            return folder if last == "." else os.path.dirname(folder)
        name = os.path.join(folder, last)
        if not (follow and stat.S_ISLNK(mode_of(backing := self.backing_path(name)))):
            return name
        if not links_left:
            raise os_error(errno.ELOOP, path)
        return self._resolved(os.path.join(folder, posix.readlink(backing)), True, links_left - 1)

    def is_passthrough(self, name: str) -> bool:
        """Whether the trial may really change it."""
        return is_a_device(name) or self._is_passthrough(name)

    # Reading

    def backing_path(self, name: str) -> str:
        """Where it really lies. For what the trial has deleted, that is a path with nothing at it."""
        written = self._written + name
        if posix.access(written, os.F_OK, follow_symlinks=False):
            is_only_a_parent = stat.S_ISDIR(mode_of(written)) and self._is_a_real_folder(name)
            return name if is_only_a_parent else written
        return written if self._is_deleted(name) else name

    def mode(self, name: str) -> int:
        return mode_of(self.backing_path(name))

    def entries(self, name: str) -> list[str]:
        """What a folder holds."""
        real = posix.listdir(name) if self._is_a_real_folder(name) else []
        kept = [entry for entry in real if not self._is_deleted(os.path.join(name, entry))]
        written = posix.listdir(self._written + name) if self.has_changed(name) else []
        return list(dict.fromkeys(kept + written))

    def has_changed(self, folder: str) -> bool:
        """Whether the trial has written or deleted something in it."""
        return stat.S_ISDIR(mode_of(self._written + folder))

    def is_a_users_file(self, name: str) -> bool:
        """Whether it is a real file that the trial has left alone so far, and may not change."""
        is_untouched = self.backing_path(name) == name
        return is_untouched and stat.S_ISREG(mode_of(name)) and not self.is_passthrough(name)

    def _is_a_real_folder(self, name: str) -> bool:
        return stat.S_ISDIR(mode_of(name)) and not self._is_deleted(name)

    def _is_deleted(self, name: str) -> bool:
        has_whiteout = posix.access(self._whiteout_path(name), os.F_OK)
        return has_whiteout or _passes_through_a_file(self._unlinked + name)

    def _whiteout_path(self, name: str) -> str:
        return f"{self._deleted}/{sha1(os.fsencode(name), usedforsecurity=False).hexdigest()}"

    # Writing

    def path_to_write(self, name: str, *, keep: bool) -> str:
        """Where to really write it. With `keep`, what it holds now is there."""
        backing = self.backing_path(name)
        mode = mode_of(backing)
        if self.is_passthrough(name):
            self._make_real_parents(name)
            return name
        if backing == name and mode and not (stat.S_ISREG(mode) or stat.S_ISLNK(mode) or stat.S_ISDIR(mode)):
            return name  # A pipe or a socket, which keeps nothing.
        if not stat.S_ISDIR(self.mode(os.path.dirname(name))):
            raise os_error(errno.ENOENT, name)
        written = self._written + name
        _make_folders(os.path.dirname(written))
        if backing == name and stat.S_ISDIR(mode):
            _make_folders(written)
        elif backing == name and mode:
            _copy(name, written, mode, with_content=keep)
        return written

    def path_to_update(self, name: str) -> str:
        """Where to open it for reading and writing. It may well only be read, so it is not copied yet."""
        if self._is_copied_on_write(name) and self.is_a_users_file(name):
            return name
        return self.path_to_write(name, keep=True)

    def _make_real_parents(self, name: str) -> None:
        """A cache may lie in a folder that the trial has made, and so is not really there."""
        parent = os.path.dirname(name)
        if not mode_of(parent) and stat.S_ISDIR(self.mode(parent)):
            _make_folders(parent)

    def remove(self, name: str) -> None:
        """Removes a file, or a folder that is empty."""
        written = self._written + name
        self._white_out(name)
        if mode := mode_of(written):
            (posix.rmdir if stat.S_ISDIR(mode) else posix.unlink)(written)

    def _white_out(self, name: str) -> None:
        mode = mode_of(name)
        if not mode or self._is_deleted(name):
            return
        _make_folders(os.path.dirname(self._written + name))
        if stat.S_ISLNK(mode):
            _make_folders(os.path.dirname(self._unlinked + name))
            _touch(self._unlinked + name)
        _touch(self._whiteout_path(name))

    def move(self, source: str, target: str) -> None:
        """Moves a file over another, or a folder to where nothing is."""
        if not stat.S_ISDIR(self.mode(source)):
            old, new = self.path_to_write(source, keep=True), self.path_to_write(target, keep=False)
            if not rename_in_place(old, new):
                _copy(old, new, mode_of(old), with_content=True, replace=True)
                posix.unlink(old)
            if new != target:
                self._white_out(target)
        else:
            _make_folders(self.path_to_write(target, keep=False))
            for entry in self.entries(source):
                self.move(f"{source}/{entry}", f"{target}/{entry}")
        if not self.is_passthrough(source):
            self.remove(source)
        elif stat.S_ISDIR(mode_of(source)):
            posix.rmdir(source)


def is_within(name: str, folders: Iterable[str]) -> bool:
    return any(f"{name}/".startswith(folder.rstrip("/") + "/") for folder in folders)


def rename_in_place(old: str, new: str) -> bool:
    """Returns False, with nothing done, where that would take a copy."""
    try:
        posix.replace(old, new)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def is_a_device(path: str) -> bool:
    return path.startswith(_DEVICES) and not _LEADS_TO_FILES.match(path)


def _passes_through_a_file(path: str) -> bool:
    try:
        posix.lstat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, NotADirectoryError)
    return False


def _touch(path: str) -> None:
    posix.close(posix.open(path, os.O_WRONLY | os.O_CREAT, 0o600))


def _make_folders(path: str) -> None:
    if not mode_of(path):
        _make_folders(os.path.dirname(path))
        try:
            posix.mkdir(path)
        except FileExistsError:  # Another process was quicker.
            return


def _copy(source: str, target: str, mode: int, *, with_content: bool, replace: bool = False) -> None:
    """Copies a file or a link. No process sees half of the copy, and without `replace` the first one wins."""
    draft = f"{os.path.dirname(target)}/.gputui-{os.getpid()}-{get_ident()}"
    try:
        if stat.S_ISLNK(mode):
            posix.symlink(posix.readlink(source), draft)
        else:
            writing = posix.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, stat.S_IMODE(mode))
            with builtin_open(writing, "wb") as copy:
                if with_content:
                    with builtin_open(source, "rb") as original:
                        shutil.copyfileobj(original, copy, _COPY_BYTES)
        if replace:
            posix.replace(draft, target)
        else:
            with suppress(FileExistsError):
                posix.link(draft, target, follow_symlinks=False)
    finally:
        with suppress(FileNotFoundError):
            posix.unlink(draft)


def path_of(descriptor: int) -> str:
    """The real path of an open file or folder."""
    if sys.platform == "darwin":  # It has no /proc.
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return posix.readlink(f"/proc/self/fd/{descriptor}")
