"""The files that a process writes: those that it has open, and the event files that bear its id."""

import heapq
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from gputui.recorder.attached.target import status_field

_MOST_PROCESSES = 200
_MOST_PIPES_IN_A_ROW = 3
_MOST_ENTRIES = 50_000
_MOST_ENTRIES_OF_A_FOLDER = 5_000
_SKIPPED = ("__pycache__", "node_modules", "site-packages")
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(?P<time>\d+)\..+\.(?P<pid>\d+)\.\d+(\D.*)?")
_CLOCK_SLACK_S = 2
_COPIERS = {"tee", "cat", "ts", "grep", "sed", "awk", "gawk", "mawk", "tr", "rotatelogs"}
"""Only through these is a pipe followed. Any other reader, such as a scheduler, serves other jobs too."""


@dataclass(frozen=True)
class Written:
    """A plain file that a process writes."""

    name: str
    """Its path as that process knows it."""
    link: str = field(compare=False)
    """A way to it under /proc, which is good for as long as the process lives."""
    identity: tuple[int, int]
    is_output: bool = field(default=False, compare=False)
    """Whether its stdout or its stderr ends up there."""

    def path(self) -> Path:
        """Its own name, unless it is deleted or in a container. Raises OSError if it is out of reach."""
        for way in (self.name, self.link):
            with suppress(OSError):
                if _identity(os.stat(way)) == self.identity:
                    return Path(way)
        raise FileNotFoundError(self.name)

    def lasting_path(self) -> Path:
        """A way to it that outlives the process. It may keep the file open, and so on the disk."""
        if (path := self.path()) == Path(self.name):
            return path
        return Path(f"/proc/self/fd/{os.open(path, os.O_RDONLY | os.O_NONBLOCK)}")


def can_look_into(pid: int) -> bool:
    try:
        for link in os.listdir(f"/proc/{pid}/fd")[:1]:
            os.readlink(f"/proc/{pid}/fd/{link}")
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


def open_for_writing(processes: Iterable[psutil.Process]) -> list[Written]:
    """Their output comes first, also where a program such as tee writes it for them."""
    found: list[Written] = []
    pids = [process.pid for process in processes][:_MOST_PROCESSES]
    for pipes_passed in range(_MOST_PIPES_IN_A_ROW + 1):
        pipes = set()
        for pid in pids:
            for link, status in _descriptors(pid, stat.S_IWUSR):
                is_output = link.name in ("1", "2") or pipes_passed > 0
                if stat.S_ISREG(status.st_mode):
                    with suppress(OSError):
                        found.append(Written(os.readlink(link), link.path, _identity(status), is_output))
                elif stat.S_ISFIFO(status.st_mode) and is_output:
                    pipes.add(_identity(status))
        pids = _copiers_that_read(pipes) if pipes else []
    return list(dict.fromkeys(sorted(found, key=lambda file: not file.is_output)))


def _descriptors(pid: int, access: int) -> Iterator[tuple["os.DirEntry[str]", os.stat_result]]:
    """Those that are open for this access, each with its file's status. Nothing is opened."""
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in links:
            with suppress(OSError):
                if _access_of(pid, link.name) & access:
                    yield link, os.stat(link.path)


def _access_of(pid: int, descriptor: str) -> int:
    flags = re.search(r"flags:\s*([0-7]+)", Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text())
    mode = int(flags[1], 8) & os.O_ACCMODE if flags else os.O_RDONLY
    return {os.O_RDONLY: stat.S_IRUSR, os.O_WRONLY: stat.S_IWUSR}.get(mode, stat.S_IRUSR | stat.S_IWUSR)


def _copiers_that_read(pipes: set[tuple[int, int]]) -> list[int]:
    return [
        process.pid
        for process in psutil.process_iter(["name"])
        if process.info["name"] in _COPIERS
        if any(_identity(status) in pipes for _, status in _descriptors(process.pid, stat.S_IRUSR))
    ]


def event_files_of(processes: Iterable[psutil.Process]) -> list[Written]:
    """TensorBoard's writer closes its file after each write, but puts the process's id in the name.

    They are looked for under the working folder, and under the folders that the command names.
    """
    started: dict[str, float] = {}
    tops: dict[str, str] = {}
    for process in list(processes)[:_MOST_PROCESSES]:
        with suppress(psutil.Error):
            # The last is its id inside its container.
            own_id = [str(process.pid), *status_field(process.pid, "NSpid")][-1]
            started[own_id] = process.create_time()
            for folder in _likely_folders(process):
                tops.setdefault(folder, f"/proc/{process.pid}/root")
    found = []
    for root, entry in _files_under(tops):
        match = _EVENT_FILE.fullmatch(entry.name)
        if match and int(match["time"]) + _CLOCK_SLACK_S >= started.get(match["pid"], float("inf")):
            with suppress(OSError):
                found.append(Written(entry.path.removeprefix(root), entry.path, _identity(entry.stat())))
    return list(dict.fromkeys(found))


def _likely_folders(process: psutil.Process) -> list[str]:
    cwd = process.cwd()
    named = [word.rpartition("=")[2] for word in process.cmdline()[1:] if "/" in word]
    return [os.path.normpath(os.path.join(cwd, folder)) for folder in [*named, "."]]


def _files_under(tops: dict[str, str]) -> Iterator[tuple[str, "os.DirEntry[str]"]]:
    """Searches the folders that changed last first, as a data set could use up the whole allowance."""
    queue = [(float("-inf"), root + folder, root) for folder, root in tops.items()]
    seen: set[str] = set()
    left = _MOST_ENTRIES
    while queue and left > 0:
        _, folder, root = heapq.heappop(queue)
        if folder in seen or folder.removeprefix(root).startswith(("/proc", "/sys", "/dev/")):
            continue
        seen.add(folder)
        with suppress(OSError), os.scandir(folder) as entries:
            for _, entry in zip(range(_MOST_ENTRIES_OF_A_FOLDER), entries, strict=False):
                left -= 1
                if entry.is_file(follow_symlinks=False):
                    yield root, entry
                elif entry.is_dir() and not (entry.name.startswith(".") or entry.name in _SKIPPED):
                    heapq.heappush(queue, (-entry.stat().st_mtime, entry.path, root))


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
