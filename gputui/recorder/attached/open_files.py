"""Finds the files that an attached process writes, through /proc, also behind a pipe to `tee`."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_MAX_PROCESSES = 200
_MAX_PIPES_IN_A_ROW = 3
_COPIERS = {"tee", "cat", "ts", "grep", "sed", "awk", "gawk", "mawk", "tr", "rotatelogs"}
"""Only through these is a pipe followed. Any other reader, such as a scheduler, serves other jobs too."""


@dataclass(frozen=True)
class WrittenFile:
    """A plain file that a process writes."""

    name: str
    """Its path as that process knows it."""
    link: str = field(compare=False)
    """A way to it under /proc, which is good for as long as the process lives."""
    identity: tuple[int, int]
    is_output: bool = field(default=False, compare=False)
    """Whether its stdout or its stderr ends up there."""
    appends: bool = field(default=False, compare=False)

    def path(self) -> Path:
        """Its own name, unless it is deleted or in a container. Raises OSError if it is out of reach."""
        for way in (self.name, self.link):
            with suppress(OSError):
                if identity_of(os.stat(way)) == self.identity:
                    return Path(way)
        raise FileNotFoundError(self.name)

    def lasting_path(self) -> Path:
        """A way to it that outlives the process. It may keep the file open, and so on the disk."""
        if (path := self.path()) == Path(self.name):
            return path
        return Path(f"/dev/fd/{os.open(path, os.O_RDONLY | os.O_NONBLOCK)}")


def named(path: Path) -> WrittenFile:
    """A file that the user has named. All of it counts."""
    return WrittenFile(os.path.realpath(path), str(path), identity_of(path.stat()))


def can_look_into(pid: int) -> bool:
    try:
        os.readlink(f"/proc/{pid}/cwd")
    except OSError:
        return False
    return True


def where_output_goes(pid: int) -> str:
    """A few words, for a process whose stdout is no file."""
    with suppress(OSError):
        name = os.readlink(f"/proc/{pid}/fd/1")
        if name.startswith(("/dev/pts/", "/dev/tty")):
            return "a terminal"
        return "a pipe" if name.startswith(("pipe:", "socket:")) else name
    return "nowhere"


def open_for_writing(processes: Iterable[psutil.Process]) -> list[WrittenFile]:
    """Their output comes first, also where a program such as tee writes it for them."""
    found: list[WrittenFile] = []
    pids = [process.pid for process in processes][:_MAX_PROCESSES]
    for pipes_passed in range(_MAX_PIPES_IN_A_ROW + 1):
        pipes = set()
        for pid in pids:
            for link, status in _descriptors(pid, os.O_WRONLY):
                is_output = link.name in ("1", "2") or pipes_passed > 0
                if stat.S_ISREG(status.st_mode):
                    with suppress(OSError):
                        name, appends = os.readlink(link), bool(_flags_of(pid, link.name) & os.O_APPEND)
                        found.append(WrittenFile(name, link.path, identity_of(status), is_output, appends))
                elif stat.S_ISFIFO(status.st_mode) and is_output:
                    pipes.add(identity_of(status))
        pids = _copiers_that_read(pipes) if pipes else []
    return list(dict.fromkeys(sorted(found, key=lambda file: not file.is_output)))


def _descriptors(pid: int, mode: int) -> Iterator[tuple["os.DirEntry[str]", os.stat_result]]:
    """The descriptors that are open in this mode or in both, each with its file's status."""
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in links:
            with suppress(OSError):
                if _flags_of(pid, link.name) & os.O_ACCMODE in (mode, os.O_RDWR):
                    yield link, os.stat(link.path)


def _flags_of(pid: int, descriptor: str) -> int:
    flags = re.search(r"flags:\s*([0-7]+)", Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text())
    return int(flags[1], 8) if flags else os.O_RDONLY


def _copiers_that_read(pipes: set[tuple[int, int]]) -> list[int]:
    return [
        process.pid
        for process in psutil.process_iter(["name"])
        if process.info["name"] in _COPIERS
        if any(identity_of(status) in pipes for _, status in _descriptors(process.pid, os.O_RDONLY))
    ]


def identity_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
