"""Runs a command as if the kernel had no Landlock. A seccomp filter makes its first system call fail."""

import ctypes
import errno
import os
import struct
import sys

LOAD_NUMBER, IF_EQUAL, RETURN = 0x20, 0x15, 0x06
NO_NEW_PRIVILEGES, SET_SECCOMP, WITH_A_FILTER = 38, 22, 2
code = [(LOAD_NUMBER, 0, 0, 0), (IF_EQUAL, 0, 1, 444), (RETURN, 0, 0, 0x50000 | errno.ENOSYS)]
code += [(RETURN, 0, 0, 0x7FFF0000)]
buffer = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in code))
libc = ctypes.CDLL(None)
assert libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
assert libc.prctl(SET_SECCOMP, WITH_A_FILTER, struct.pack("HP", len(code), ctypes.addressof(buffer))) == 0
os.execv(sys.argv[1], sys.argv[1:])
