"""Finding a process's event files. TensorBoard closes them after each write, but names them by its id."""

import heapq
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import psutil

from gputui.recorder.attached.open_files import WrittenFile, identity_of
from gputui.recorder.attached.target import host_name
from gputui.recorder.processes import status_field

_MAX_ENTRIES = 50_000
_MAX_ENTRIES_OF_A_FOLDER = 5_000
_SKIPPED = ("__pycache__", "node_modules", "site-packages")
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(?P<time>\d+)\.(?P<host>.+)\.(?P<pid>\d+)\.\d+(\D.*)?")
_CLOCK_SLACK_S = 2


class EventFileSearch:
    """It remembers the processes that it is told of, so that it finds their last files after their end."""

    def __init__(self) -> None:
        self._started: dict[tuple[str | None, str], float] = {}
        """By the host's name and the process's id, as the process itself knows them."""
        self._roots: dict[str, str] = {}
        """For each folder to search, what goes before its path: nothing, unless it is in a container."""

    def note(self, processes: Iterable[psutil.Process]) -> None:
        for process in processes:
            with suppress(psutil.Error, OSError):
                own_id = [str(process.pid), *status_field(process.pid, "NSpid")][-1]
                self._started[host_name(process), own_id] = process.create_time()
                root = f"/proc/{process.pid}/root"
                has_our_files = os.path.samefile(f"/proc/{process.pid}/ns/mnt", "/proc/self/ns/mnt")
                for folder in _likely_folders(process):
                    self._roots.setdefault(folder, "" if has_our_files else root)

    def find(self) -> list[WrittenFile]:
        """Searches the working folders, and the folders that the commands name."""
        found = []
        for root, entry in _files_under(self._roots):
            if (match := _EVENT_FILE.fullmatch(entry.name)) and self._is_theirs(match):
                with suppress(OSError):
                    found.append(
                        WrittenFile(entry.path.removeprefix(root), entry.path, identity_of(entry.stat()))
                    )
        return list(dict.fromkeys(found))

    def _is_theirs(self, name: re.Match[str]) -> bool:
        """On a shared disk, another machine's process or an earlier one may have the same id."""
        started = self._started.get((name["host"], name["pid"])) or self._started.get((None, name["pid"]))
        return started is not None and int(name["time"]) + _CLOCK_SLACK_S >= started


def _likely_folders(process: psutil.Process) -> list[str]:
    cwd = process.cwd()
    named = [word.rpartition("=")[2] for word in process.cmdline()[1:] if "/" in word]
    return [os.path.normpath(os.path.join(cwd, folder)) for folder in [*named, "."]]


def _files_under(tops: dict[str, str]) -> Iterator[tuple[str, "os.DirEntry[str]"]]:
    """Searches the folders that changed last first, as a data set could use up the whole allowance."""
    queue = [(float("-inf"), root + folder, root) for folder, root in tops.items()]
    seen: set[str] = set()
    left = _MAX_ENTRIES
    while queue and left > 0:
        _, folder, root = heapq.heappop(queue)
        if folder in seen or folder.removeprefix(root).startswith(("/proc", "/sys", "/dev/")):
            continue
        seen.add(folder)
        with suppress(OSError), os.scandir(folder) as entries:
            for _, entry in zip(range(_MAX_ENTRIES_OF_A_FOLDER), entries, strict=False):
                left -= 1
                if entry.is_file(follow_symlinks=False):
                    yield root, entry
                elif entry.is_dir() and not (entry.name.startswith(".") or entry.name in _SKIPPED):
                    heapq.heappush(queue, (-entry.stat().st_mtime, entry.path, root))
