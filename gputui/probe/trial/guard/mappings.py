"""Mapping a user's file for writing, as np.memmap does by default, without copying it.

The kernel cannot tell when such a mapping is written to. So it is made private, and the file is copied when
the mapping is flushed or closed with pages that have changed.
"""

from __future__ import annotations

import ctypes
import fcntl
import math
import mmap
import os
import sys
from typing import Any

NOT_COPIED_YET = os.O_RDONLY | os.O_DSYNC
"""The flags that mark a descriptor of kernel/copy_on_write.py. O_DSYNC does nothing for a reader."""

SMALL_BYTES = 1 << 20
"""A smaller file is more likely a script's notes than its data, so it is copied and behaves exactly."""
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_READ_AND_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_PAGEMAP_ENTRY_BYTES = 8
_UNCHANGED = bytes(top for top in range(256) if top & 0x20 or not top & 0xC0)
"""The top bytes of the entries for pages that are still the file's, or are neither in memory nor in swap."""


def is_not_copied_yet(flags: int) -> bool:
    return flags & (os.O_ACCMODE | os.O_DSYNC) == NOT_COPIED_YET


class CopyOnWriteMmap(mmap.mmap):
    """Takes the place of `mmap.mmap`."""

    _origin: tuple[str, int] | None = None
    """For one that was made private and has not been flushed: its file and its offset."""

    def __new__(
        cls,
        fileno: int,
        length: int,
        flags: int = mmap.MAP_SHARED,
        prot: int = _READ_AND_WRITE,
        access: int = mmap.ACCESS_DEFAULT,
        offset: int = 0,
        **options: Any,
    ) -> Any:
        make: Any = super().__new__
        is_shared = access == mmap.ACCESS_DEFAULT and flags & mmap.MAP_SHARED
        writes = access == mmap.ACCESS_WRITE or (is_shared and prot & mmap.PROT_WRITE)
        is_the_users = fileno >= 0 and is_not_copied_yet(fcntl.fcntl(fileno, fcntl.F_GETFL))
        if not is_the_users or (writes and os.fstat(fileno).st_size < SMALL_BYTES):
            return make(cls, fileno, length, flags, prot, access, offset, **options)
        # Python duplicates the descriptor that it is given, and that would copy the file.
        path = os.readlink(f"/proc/self/fd/{fileno}")
        with open(path, "rb") as file:
            if not writes:
                return make(cls, file.fileno(), length, flags, prot, access, offset, **options)
            mapping = make(cls, file.fileno(), length, mmap.MAP_PRIVATE | _MAP_NORESERVE, offset=offset)
        mapping._origin = path, offset
        return mapping

    def flush(self, *arguments: Any) -> None:
        self._write_back()
        super().flush(*arguments)

    def close(self) -> None:
        self._write_back()
        super().close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._write_back()

    def _write_back(self) -> None:
        """Writes a private one that has changed to a copy of the file, and maps that at the same address."""
        if self._origin is None or self.closed:
            return
        address = ctypes.addressof(ctypes.c_char.from_buffer(self))
        if not _has_changed_pages(address, len(self)):
            return
        (path, offset), self._origin = self._origin, None
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write(self)
            file.flush()
            place = ctypes.c_void_p(address), ctypes.c_size_t(len(self))
            flags = mmap.MAP_SHARED | _MAP_FIXED
            ctypes.CDLL(None).mmap(*place, _READ_AND_WRITE, flags, file.fileno(), ctypes.c_long(offset))


def _has_changed_pages(address: int, size: int) -> bool:
    with open("/proc/self/pagemap", "rb") as file:
        file.seek(address // mmap.PAGESIZE * _PAGEMAP_ENTRY_BYTES)
        entries = file.read(math.ceil(size / mmap.PAGESIZE) * _PAGEMAP_ENTRY_BYTES)
    return bool(entries[_PAGEMAP_ENTRY_BYTES - 1 :: _PAGEMAP_ENTRY_BYTES].translate(None, _UNCHANGED))
