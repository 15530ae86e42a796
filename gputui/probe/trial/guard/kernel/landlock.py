"""Landlock: the kernel refuses writes outside some folders, by this thread and by all that it starts."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable

from gputui import linux

SHARED_MEMORY = "/dev/shm"
MOVES_BETWEEN_FOLDERS = 2
"""Before this version, Landlock lets no file be renamed into another folder, even where it may be written."""

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASKS_FOR_THE_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 13, 1 << 14
_REMOVE_OR_MAKE_ANYTHING = 0x1FF0
_RIGHTS_SINCE = {1: _WRITE_FILE | _REMOVE_OR_MAKE_ANYTHING, MOVES_BETWEEN_FOLDERS: _REFER, 3: _TRUNCATE}
_SCOPES_SINCE, _SIGNALS = 6, 1 << 1


def version() -> int:
    """Raises OSError if the kernel has no Landlock, or has it turned off."""
    return linux.system_call(_CREATE_RULESET, None, 0, _ASKS_FOR_THE_VERSION)


def restrict_to(folders: Iterable[str]) -> None:
    """Devices and shared memory stay writable too, as CUDA and DataLoader workers need them."""
    known = version()
    everything = sum(rights for since, rights in _RIGHTS_SINCE.items() if since <= known)
    rules = dict.fromkeys(folders, everything)
    rules.update(dict.fromkeys(("/dev", "/proc"), _WRITE_FILE | _TRUNCATE))
    rules[SHARED_MEMORY] = _WRITE_FILE | _TRUNCATE | _MAKE_FILE | _REMOVE_FILE
    # With that scope, a wrapper's `pkill python` cannot reach the user's other jobs.
    attributes = struct.pack("QQQ", everything, 0, _SIGNALS if known >= _SCOPES_SINCE else 0)
    ruleset = linux.system_call(_CREATE_RULESET, attributes, len(attributes), 0)
    for folder in filter(os.path.isdir, rules):
        descriptor = os.open(folder, os.O_PATH)
        rule = struct.pack("=Qi", rules[folder] & everything, descriptor)
        linux.system_call(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        os.close(descriptor)
    linux.give_up_new_privileges()
    linux.system_call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
