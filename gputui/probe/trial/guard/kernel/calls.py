"""The system calls that can change a file: their numbers, and what their arguments are."""

from __future__ import annotations

import errno
import os
from typing import Literal, NamedTuple

Action = Literal[
    "open", "mkdir", "unlink", "rmdir", "rename", "link", "symlink", "mknod", "truncate", "metadata",
    "write", "fcntl", "mmap",
]  # fmt: skip
ON_A_DESCRIPTOR: tuple[Action, ...] = ("write", "fcntl", "mmap")
FIRST_UNKNOWN_NUMBER = 452
"""Any from here on is answered as an older kernel would, so that no new call can get around the table."""


class SystemCall(NamedTuple):
    action: Action
    on_x86: int
    on_arm: int | None
    arguments: str
    """Their names, in order. `at` is the folder that `path` starts from, and `new_at` that of `new_path`."""

    def position_of(self, name: str) -> int:
        return self.arguments.split().index(name)


CALLS = {
    "open": SystemCall("open", 2, None, "path flags mode"),
    "creat": SystemCall("open", 85, None, "path mode"),
    "openat": SystemCall("open", 257, 56, "at path flags mode"),
    "mkdir": SystemCall("mkdir", 83, None, "path mode"),
    "mkdirat": SystemCall("mkdir", 258, 34, "at path mode"),
    "rmdir": SystemCall("rmdir", 84, None, "path"),
    "unlink": SystemCall("unlink", 87, None, "path"),
    "unlinkat": SystemCall("unlink", 263, 35, "at path flags"),
    "rename": SystemCall("rename", 82, None, "path new_path"),
    "renameat": SystemCall("rename", 264, 38, "at path new_at new_path"),
    "renameat2": SystemCall("rename", 316, 276, "at path new_at new_path flags"),
    "link": SystemCall("link", 86, None, "path new_path"),
    "linkat": SystemCall("link", 265, 37, "at path new_at new_path"),
    "symlink": SystemCall("symlink", 88, None, "target path"),
    "symlinkat": SystemCall("symlink", 266, 36, "target at path"),
    "mknod": SystemCall("mknod", 133, None, "path mode"),
    "mknodat": SystemCall("mknod", 259, 33, "at path mode"),
    "truncate": SystemCall("truncate", 76, 45, "path length"),
    # Landlock does not cover these. With no `path`, they work on the file that `at` is open on.
    "chmod": SystemCall("metadata", 90, None, "path"),
    "fchmod": SystemCall("metadata", 91, 52, "at"),
    "fchmodat": SystemCall("metadata", 268, 53, "at path"),
    "chown": SystemCall("metadata", 92, None, "path"),
    "fchown": SystemCall("metadata", 93, 55, "at"),
    "lchown": SystemCall("metadata", 94, None, "path"),
    "fchownat": SystemCall("metadata", 260, 54, "at path"),
    "utime": SystemCall("metadata", 132, None, "path"),
    "utimes": SystemCall("metadata", 235, None, "path"),
    "futimesat": SystemCall("metadata", 261, None, "at path"),
    "utimensat": SystemCall("metadata", 280, 88, "at path"),
    "setxattr": SystemCall("metadata", 188, 5, "path"),
    "lsetxattr": SystemCall("metadata", 189, 6, "path"),
    "fsetxattr": SystemCall("metadata", 190, 7, "at"),
    "removexattr": SystemCall("metadata", 197, 14, "path"),
    "lremovexattr": SystemCall("metadata", 198, 15, "path"),
    "fremovexattr": SystemCall("metadata", 199, 16, "at"),
    # These matter only for the descriptors of copy_on_write.py, which a duplicate would no longer be.
    "write": SystemCall("write", 1, 64, "descriptor"),
    "pwrite64": SystemCall("write", 18, 68, "descriptor"),
    "writev": SystemCall("write", 20, 66, "descriptor"),
    "pwritev": SystemCall("write", 296, 70, "descriptor"),
    "pwritev2": SystemCall("write", 328, 287, "descriptor"),
    "ftruncate": SystemCall("write", 77, 46, "descriptor"),
    "fallocate": SystemCall("write", 285, 47, "descriptor"),
    "sendfile": SystemCall("write", 40, 71, "descriptor"),
    "copy_file_range": SystemCall("write", 326, 285, "source offset descriptor"),
    "dup": SystemCall("write", 32, 23, "descriptor"),
    "dup2": SystemCall("write", 33, None, "descriptor"),
    "dup3": SystemCall("write", 292, 24, "descriptor"),
    "fcntl": SystemCall("fcntl", 72, 25, "descriptor command"),
    "mmap": SystemCall("mmap", 9, 222, "address length protection flags descriptor"),
}


class Architecture(NamedTuple):
    audit_code: int
    seccomp: int
    ioctl: int
    calls: dict[int, SystemCall]
    """By number."""


def this_architecture() -> Architecture:
    """Raises OSError for one whose numbers are not in the table."""
    machine = os.uname().machine
    if machine == "x86_64":
        return Architecture(0xC000003E, 317, 16, {call.on_x86: call for call in CALLS.values()})
    if machine == "aarch64":
        return Architecture(
            0xC00000B7, 277, 29, {call.on_arm: call for call in CALLS.values() if call.on_arm}
        )
    raise OSError(errno.ENOSYS, f"gputui does not know the system calls of {machine}")
