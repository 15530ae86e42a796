"""The ways in which a training process, thread or task can end. Few of them run atexit functions."""

from __future__ import annotations

import ctypes
import functools
import os
import posix
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

ErrorReport = Callable[[BaseException], None]


def before_os_exit(finish: Callable[[int], None]) -> None:
    """`finish` is given the exit code."""
    leave = os._exit

    @functools.wraps(leave)
    def finish_and_leave(status: int) -> NoReturn:
        try:
            finish(status)
        finally:
            leave(status)

    # pickle looks the function up in posix.
    os._exit = posix._exit = finish_and_leave


def leave_the_exit_code(path: str, code: int | None) -> None:
    """Writes the code to a file, as one byte. None stands for the one that Python is about to exit with.

    Python does not tell atexit functions that code. But glibc's `on_exit` calls a function with it and with
    one pointer, which are just the arguments of `fputc`.
    """
    if code is not None:
        with open(path, "wb") as file:
            file.write(bytes([code % 256]))
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.fopen.restype = ctypes.c_void_p
        if stream := libc.fopen(os.fsencode(path), b"we"):
            libc.on_exit(libc.fputc, ctypes.c_void_p(stream))


def before_a_child_ends(finish: Callable[[], None]) -> None:
    """Calls `finish` before a child process of multiprocessing exits."""
    process = sys.modules.get("multiprocessing.process")
    if process and process.parent_process():
        from multiprocessing import util

        util.Finalize(None, finish, exitpriority=100)


def when_a_child_dies(report: ErrorReport) -> None:
    """Reports an uncaught exception in a child of multiprocessing's, which only prints it."""
    print_exc = traceback.print_exc

    @functools.wraps(print_exc)
    def print_and_report(*arguments: Any, **options: Any) -> None:
        print_exc(*arguments, **options)
        error, caller = sys.exc_info()[1], sys._getframe(1)
        if isinstance(error, Exception) and _is_in(caller, "multiprocessing.process"):
            report(error)

    traceback.print_exc = print_and_report


def before_each_pool_result(settle: Callable[[], None]) -> bool:
    """Says whether this is a worker of a multiprocessing.Pool, which may kill it after its last result."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "worker" and _is_in(frame, "multiprocessing.pool")):
        frame = frame.f_back
    writer = getattr(frame.f_locals.get("outqueue"), "_writer", None) if frame else None
    if writer is None:
        return False
    send = writer.send_bytes

    def settle_and_send(*arguments: Any, **options: Any) -> None:
        settle()
        send(*arguments, **options)

    writer.send_bytes = settle_and_send
    return True


def when_a_thread_dies(has_trained: Callable[[], bool], report: ErrorReport) -> None:
    """Reports an uncaught exception in a thread that has trained. The process would exit with 0."""
    hook = threading.excepthook

    @functools.wraps(hook)
    def print_and_report(details: threading.ExceptHookArgs) -> None:
        if isinstance(details.exc_value, Exception) and has_trained():
            report(details.exc_value)
        hook(details)

    threading.excepthook = print_and_report


def _is_in(frame: FrameType, module: str) -> bool:
    return frame.f_globals.get("__name__") == module
