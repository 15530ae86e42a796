"""seccomp: the kernel holds each call that could change a file, until a listener has answered it."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import struct
from contextlib import suppress
from typing import NamedTuple

from gputui import linux
from gputui.probe.trial.guard.kernel import calls
from gputui.probe.trial.guard.kernel.calls import SystemCall
from gputui.probe.trial.guard.operations import WRITING_FLAGS

WATCHED_DESCRIPTORS = range(896, 1024)
"""A write is held only if it is to one of these. They end where `select` and the usual `ulimit -n` do."""

_LOAD, _RETURN = 0x20, 0x06
_IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT = 0x15, 0x35, 0x45
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _HOLD, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_IO_URING_SETUP, _OPENAT2 = 425, 437
"""Their arguments lie in memory, where a filter cannot look. Programs do without them."""
_SET_INODE_FLAGS = (0x40086602, 0x401C5820)
"""The ioctls of `chattr`."""
_OPENS_SHARED_MEMORY = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW | os.O_CLOEXEC
"""A DataLoader's worker does so for each tensor. It can only make a new file, so it is left to Landlock."""

_SET_FILTER, _KEEP_SPECULATING, _NEW_LISTENER, _IGNORE_SIGNALS = 1, 4, 8, 32
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_CONTINUE = _AT_THIS_NUMBER = _WAKE_ON_THE_SAME_CORE = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_PATH_MAX = 4096


class HeldCall(NamedTuple):
    """A seccomp notification: a system call whose thread waits for the answer."""

    id: int
    thread: int
    action: calls.Action
    arguments: dict[str, int]

    def integer(self, name: str, default: int = 0) -> int:
        """An argument that is an `int` in C."""
        return ctypes.c_int(self.arguments.get(name, default)).value

    def text(self, name: str) -> str:
        """An argument that is a string. It is empty if the call has none, or gives NULL."""
        if not (address := self.arguments.get(name)):
            return ""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.fsdecode(os.pread(memory, _PATH_MAX, address).partition(b"\0")[0])
        finally:
            os.close(memory)


class Listener:
    def __init__(self) -> None:
        """Puts the filter on this thread and on all that it starts. Another thread must answer the calls."""
        architecture = calls.this_architecture()
        self._calls = architecture.calls
        code = _program(architecture)
        buffer = ctypes.create_string_buffer(b"".join(code))
        program = struct.pack("HP", len(code), ctypes.addressof(buffer))
        # Without _KEEP_SPECULATING, kernels before 5.16 slow all of a filtered process's code.
        flags = _NEW_LISTENER | _KEEP_SPECULATING
        try:
            descriptor = linux.system_call(
                architecture.seccomp, _SET_FILTER, flags | _IGNORE_SIGNALS, program
            )
        except OSError:  # Before Linux 5.19.
            descriptor = linux.system_call(architecture.seccomp, _SET_FILTER, flags, program)
        self._descriptor = descriptor
        with suppress(OSError):  # Before Linux 6.6.
            fcntl.ioctl(descriptor, _SET_FLAGS, _WAKE_ON_THE_SAME_CORE)

    def receive(self) -> HeldCall:
        """Waits for a call. Like the other methods, it raises OSError if the caller has been killed."""
        buffer = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(self._descriptor, _RECEIVE, buffer)
        call_id, thread, _, number, _, _, *values = _NOTIFICATION.unpack(buffer)
        call = self._calls[number]
        return HeldCall(call_id, thread, call.action, dict(zip(call.arguments.split(), values)))

    def answer(self, call: HeldCall, result: int | None) -> None:
        """None lets the kernel make the call. Otherwise it is not made, and a negative result is an errno."""
        if result is None:
            response = struct.pack("QqiI", call.id, 0, 0, _CONTINUE)
        else:
            response = struct.pack("QqiI", call.id, max(result, 0), min(result, 0), 0)
        fcntl.ioctl(self._descriptor, _SEND, bytearray(response))

    def open_for(
        self, call: HeldCall, path: str, flags: int, mode: int = 0, number: int = 0, position: int = 0
    ) -> int:
        """Opens a file in the caller's process. It gets the descriptor `number`, or with 0 any."""
        descriptor = os.open(path, flags, mode)
        try:
            if position:
                os.lseek(descriptor, position, os.SEEK_SET)
            how = _AT_THIS_NUMBER if number else 0
            request = struct.pack("QIIII", call.id, how, descriptor, number, flags & os.O_CLOEXEC)
            return int(fcntl.ioctl(self._descriptor, _ADD_DESCRIPTOR, bytearray(request)))
        finally:
            os.close(descriptor)


# The filter is a classic BPF program. Each part of it is a list of instructions that ends in a return.


def _program(architecture: calls.Architecture) -> list[bytes]:
    missing = _return(_FAIL | errno.ENOSYS)
    code = [_instruction(_LOAD, _ARCHITECTURE_AT), *_unless(_IF_EQUAL, architecture.audit_code, missing)]
    code += [_instruction(_LOAD, _NUMBER_AT), *_if(_IF_AT_LEAST, calls.FIRST_UNKNOWN_NUMBER, missing)]
    for number in (_IO_URING_SETUP, _OPENAT2):
        code += _if(_IF_EQUAL, number, missing)
    for number, call in architecture.calls.items():
        code += _if(_IF_EQUAL, number, _rule_for(call))
    on_ioctl = [_load_argument(1)]
    for request in _SET_INODE_FLAGS:
        on_ioctl += _if(_IF_EQUAL, request, _return(_FAIL | errno.EOPNOTSUPP))
    return [*code, *_if(_IF_EQUAL, architecture.ioctl, on_ioctl + _return(_ALLOW)), *_return(_ALLOW)]


def _rule_for(call: SystemCall) -> list[bytes]:
    allow, hold = _return(_ALLOW), _return(_HOLD)
    if call.action in calls.ON_A_DESCRIPTOR:
        return [
            _load_argument(call.position_of("descriptor")),
            *_if(_IF_AT_LEAST, WATCHED_DESCRIPTORS.stop, allow),
            *_if(_IF_AT_LEAST, WATCHED_DESCRIPTORS.start, hold),
            *allow,
        ]
    if call.action == "open" and "flags" in call.arguments:
        return [
            _load_argument(call.position_of("flags")),
            *_if(_IF_EQUAL, _OPENS_SHARED_MEMORY, allow),
            # `mkdir -p` and `cp` open a folder to write in it, and it may be one that only the overlay has.
            *_if(_IF_ANY_BIT, WRITING_FLAGS | os.O_DIRECTORY, hold),
            *allow,
        ]
    return hold


def _if(test: int, value: int, then: list[bytes]) -> list[bytes]:
    return [_instruction(test, value, skip_if_false=len(then)), *then]


def _unless(test: int, value: int, then: list[bytes]) -> list[bytes]:
    return [_instruction(test, value, skip_if_true=len(then)), *then]


def _load_argument(position: int) -> bytes:
    """Its lower 32 bits."""
    return _instruction(_LOAD, _ARGUMENTS_AT + 8 * position)


def _return(action: int) -> list[bytes]:
    return [_instruction(_RETURN, action)]


def _instruction(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, value)
