"""Mapping a user's file for writing, as np.memmap does by default, without copying it.

The kernel cannot tell when such a mapping is written to. So it is made private, and only a `flush` copies it.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
from typing import Any

NOT_COPIED_YET = os.O_RDONLY | os.O_DSYNC
"""The flags that mark a descriptor of kernel/copy_on_write.py. O_DSYNC does nothing for a reader."""

SMALL_BYTES = 1 << 20
"""A smaller file is more likely a script's notes than its data, so it is copied and behaves exactly."""
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_READ_AND_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


def is_not_copied_yet(flags: int) -> bool:
    return flags & (os.O_ACCMODE | os.O_DSYNC) == NOT_COPIED_YET


class SparingMapping(mmap.mmap):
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
        """Writes a private one to a copy of the file, and maps that at the same address."""
        if self._origin is None:
            super().flush(*arguments)
            return
        (path, offset), self._origin = self._origin, None
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write(self)
            file.flush()
            address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self)))
            size, flags = ctypes.c_size_t(len(self)), mmap.MAP_SHARED | _MAP_FIXED
            ctypes.CDLL(None).mmap(
                address, size, _READ_AND_WRITE, flags, file.fileno(), ctypes.c_long(offset)
            )
