"""What `os.scandir` gives for a folder that a trial has changed."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from typing import Any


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
