"""Copying a user's file only once a trial writes to it.

np.memmap, SQLite and LMDB open a dataset for reading and writing even if they only read. Such a file is
opened read-only, at a descriptor whose writes seccomp holds. The first one copies the file to the overlay,
and puts the copy at that descriptor.
"""

from __future__ import annotations

import fcntl
import mmap
import os
from contextlib import suppress

from gputui.probe.guard.kernel.seccomp import WATCHED_DESCRIPTORS, HeldCall, Listener
from gputui.probe.guard.mappings import NOT_COPIED_YET, is_not_copied_yet
from gputui.probe.guard.overlay import Overlay

_KEPT_FLAGS = os.O_APPEND | os.O_CLOEXEC
_MARGIN = 16
"""A process whose own descriptors come so near to the watched ones may take one of those at any moment."""
_LOCKS = (fcntl.F_SETLK, fcntl.F_SETLKW, 37, 38)  # The last two are F_OFD_SETLK and F_OFD_SETLKW.
_DUPLICATES = (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC)


class CopyOnWrite:
    def __init__(self, listener: Listener, overlay: Overlay) -> None:
        self._listener, self._overlay = listener, overlay

    def open(self, call: HeldCall, name: str, flags: int) -> int | None:
        """The descriptor, or None if the process has no watched one to spare."""
        taken = set(map(int, os.listdir(f"/proc/{call.thread}/fd")))
        free = [number for number in WATCHED_DESCRIPTORS if number not in taken]
        if free and WATCHED_DESCRIPTORS.start - _MARGIN not in taken:
            with suppress(OSError):  # Its `ulimit -n` is too low.
                flags = flags & _KEPT_FLAGS | NOT_COPIED_YET
                return self._listener.open_for(call, name, flags, number=free[-1])
        return None

    def answer(self, call: HeldCall) -> int | None:
        """For a call on a watched descriptor, as `Listener.answer` takes it."""
        number = call.integer("descriptor")
        try:
            with open(f"/proc/{call.thread}/fdinfo/{number}") as file:
                state = dict(line.split()[:2] for line in file.readlines()[:2])
        except FileNotFoundError:  # It is not open, as the kernel will say.
            return None
        flags = int(state["flags:"], 8)
        if not is_not_copied_yet(flags):
            return None
        if call.action == "fcntl" and call.integer("command") in _LOCKS:
            return 0  # A lock on the real file could hold up the user's own job.
        if _may_write(call):
            name = os.readlink(f"/proc/{call.thread}/fd/{number}")
            copy, position = self._overlay.place_to_write(name, keep=True), int(state["pos:"])
            self._listener.open_for(
                call, copy, flags & _KEPT_FLAGS | os.O_RDWR, number=number, position=position
            )
        return None


def _may_write(call: HeldCall) -> bool:
    if call.action == "mmap":
        return bool(call.integer("protection") & mmap.PROT_WRITE and call.integer("flags") & mmap.MAP_SHARED)
    return call.action == "write" or call.integer("command") in _DUPLICATES
