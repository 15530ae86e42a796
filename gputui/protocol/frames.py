"""Telling the user's own code from libraries and from gputui, in a live stack or a printed one."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

_PROBE = re.compile(r"/gputui/(probe/|speedups/|capture/|torch_tools/|torch_private/|after_import\.py$)")
_NOT_THE_USERS = re.compile(
    r"^<"  # <string>, <frozen runpy>
    r"|-packages/"
    r"|/lib(64)?/python\d"
    # In a checkout. The user's own code may well lie elsewhere in a folder named gputui.
    rf"|{_PROBE.pattern}"
    r"|/gputui/(protocol/|worker/|workloads/|__init__\.py$)"
)
_PRINTED_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


class Frame(NamedTuple):
    file: str
    line: int | None

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}, line {self.line}"

    @property
    def short(self) -> str:
        """The file's name and the line, as in train.py:24."""
        return f"{self.file.rpartition('/')[2]}:{self.line}"


@lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    return not _NOT_THE_USERS.search(file.replace("\\", "/"))


def is_probes(file: str) -> bool:
    return _PROBE.search(file) is not None


def innermost_users(frames: Iterable[Frame]) -> Frame | None:
    """The last frame that is in the user's code. `frames` run from the outermost in, as in a traceback."""
    own = [frame for frame in frames if is_users(frame.file)]
    return own[-1] if own else None


def current_users() -> Frame | None:
    """The innermost frame of the user's code in the calling thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return Frame(frame.f_code.co_filename, frame.f_lineno) if frame else None


def in_text(stack: str) -> list[Frame]:
    """The frames of a printed traceback."""
    return [Frame(file, int(line[:9])) for file, line in _PRINTED_FRAME.findall(stack)]
