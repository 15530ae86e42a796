"""Thin wrappers of prctl and syscall, for what only Linux can do for a process."""

from __future__ import annotations

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38


def adopt_orphans() -> None:
    """Makes this process the parent of any grandchild whose parent dies, so that a stop still finds it."""
    _set(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(parent_pid: int) -> None:
    """Has the kernel kill this process when its parent ends, even in an import or while it is suspended."""
    _set(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent_pid:
        os._exit(0)


def give_up_new_privileges() -> None:
    """Landlock and seccomp require it. Programs such as sudo then no longer work."""
    _set(_PR_SET_NO_NEW_PRIVS, 1)


def system_call(number: int, *arguments: int | bytes | None) -> int:
    """Makes one that libc has no function for. Raises OSError if it fails."""
    values = [ctypes.c_long(value) if isinstance(value, int) else value for value in (number, *arguments)]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _set(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
