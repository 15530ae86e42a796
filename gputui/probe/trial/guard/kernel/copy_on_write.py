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
from typing import NamedTuple

from gputui.probe.trial.guard.kernel.seccomp import WATCHED_DESCRIPTORS, HeldCall, Listener
from gputui.probe.trial.guard.mappings import NOT_COPIED_YET, SMALL_BYTES, is_not_copied_yet
from gputui.probe.trial.guard.overlay import Overlay

_KEPT_FLAGS = os.O_APPEND | os.O_CLOEXEC
_DESCRIPTOR_MARGIN = 16
"""A process whose own descriptors come so near to the watched ones may take one of those at any moment."""
_LOCKS = (fcntl.F_SETLK, fcntl.F_SETLKW, 37, 38)  # The last two are F_OFD_SETLK and F_OFD_SETLKW.
_DUPLICATES = (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC)


class CopyOnWrite:
    def __init__(self, listener: Listener, overlay: Overlay) -> None:
        self._listener, self._overlay = listener, overlay

    def open(self, call: HeldCall, name: str, flags: int) -> int | None:
        """The descriptor, or None if the process has no watched one to spare."""
        taken = _descriptors_of(call.thread)
        free = [number for number in WATCHED_DESCRIPTORS if number not in taken]
        if free and WATCHED_DESCRIPTORS.start - _DESCRIPTOR_MARGIN not in taken:
            with suppress(OSError):  # Its `ulimit -n` is too low.
                flags = flags & _KEPT_FLAGS | NOT_COPIED_YET
                return self._listener.open_for(call, name, flags, number=free[-1])
        return None

    def answer(self, call: HeldCall) -> int | None:
        """For a call on a watched descriptor, as `Listener.answer` takes it."""
        opened = _deferred_descriptor(call.thread, call.integer("descriptor"))
        if opened is None:
            return None
        if call.action == "fcntl" and call.integer("command") in _LOCKS:
            return 0  # A lock on the real file could hold up the user's own job.
        if _needs_the_copy(call, opened.name):
            copy = self._overlay.path_to_write(opened.name, keep=True)
            # The process may have it open several times, as in a pool of connections to a database.
            for number in _descriptors_of(call.thread).intersection(WATCHED_DESCRIPTORS):
                if (other := _deferred_descriptor(call.thread, number)) and other.name == opened.name:
                    flags = other.flags & _KEPT_FLAGS | os.O_RDWR
                    self._listener.open_for(call, copy, flags, number=number, position=other.position)
        return None


class _OpenDescriptor(NamedTuple):
    name: str
    flags: int
    position: int


def _descriptors_of(thread: int) -> set[int]:
    return set(map(int, os.listdir(f"/proc/{thread}/fd")))


def _deferred_descriptor(thread: int, number: int) -> _OpenDescriptor | None:
    """None for any other descriptor, and for one that is not open."""
    with suppress(FileNotFoundError), open(f"/proc/{thread}/fdinfo/{number}") as file:
        state = dict(line.split()[:2] for line in file.readlines()[:2])
        if is_not_copied_yet(flags := int(state["flags:"], 8)):
            return _OpenDescriptor(os.readlink(f"/proc/{thread}/fd/{number}"), flags, int(state["pos:"]))
    return None


def _needs_the_copy(call: HeldCall, name: str) -> bool:
    if call.action != "mmap":
        return call.action == "write" or call.integer("command") in _DUPLICATES
    # A mapping that is only for reading would not show later writes, and LMDB relies on that.
    may_differ = call.integer("protection") & mmap.PROT_WRITE or os.path.getsize(name) < SMALL_BYTES
    return bool(may_differ and call.integer("flags") & mmap.MAP_SHARED)
