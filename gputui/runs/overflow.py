"""A run's file that goes on in the temporary folder while the store has no room. It needs no library.

The link FILE.rest then points to the overflow, whose name ends in the offset at which it takes over. A link
takes no room on the disk. Whoever appends the overflow to the file has mended the run.
"""

import os
import shlex
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

LINK_SUFFIX = ".rest"
_FOLDERS = (None, "/tmp")
"""None is $TMPDIR. If its path is long, the link would need a block of the full disk."""


class Overflow(NamedTuple):
    path: Path
    start: int


def overflow_of(path: Path) -> Overflow | None:
    try:
        target = Path(os.readlink(f"{path}{LINK_SUFFIX}"))
        return Overflow(target, int(target.suffix[1:])) if target.name.startswith("gputui-") else None
    except (OSError, ValueError):
        return None


def recovery_advice(folder: Path) -> list[str]:
    """Sentences on the overflows of a run's files, if it has any."""
    commands, lost = {}, []
    for link in sorted(folder.glob(f"*{LINK_SUFFIX}")):
        with suppress(OSError):
            path = link.with_suffix("")
            if (overflow := overflow_of(path)) is None or path.stat().st_size > overflow.start:
                continue  # It has been mended.
            if overflow.path.exists():
                commands[path.name] = f"cat {shlex.quote(str(overflow.path))} >> {shlex.quote(str(path))}"
            else:
                lost.append(path.name)
    sentences = [f"The store had no room, and the end of {' and '.join(lost)} is lost."] if lost else []
    if commands:
        sentences.append(
            f"The store had no room for the end of {' and '.join(commands)}, which is lost once the "
            f"temporary folder is cleaned. To keep it, make room after the run and run: "
            + " && ".join(commands.values())
        )
    return sentences


class OverflowingFile:
    """The writer. It appends, and only one process may."""

    def __init__(self, path: Path) -> None:
        self.problem: str | None = None
        """Why the latest write went nowhere."""
        self._path, self._link = path, Path(f"{path}{LINK_SUFFIX}")
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        # The app may import many logs. A recorder's threads may write until its very end.
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._overflow: Overflow | None = None
        self._overflow_descriptor = -1

    def write(self, data: bytes | bytearray) -> int:
        """Returns how much has been stored, which is less than all only if neither place has room."""
        written = self._append(data)
        if self.problem and (self.move_back() if self._overflow else any(map(self._overflow_to, _FOLDERS))):
            written += self._append(data[written:])
        return written

    def move_back(self) -> bool:
        """Moves the overflow into the file if there is room by now, and says whether it has."""
        if self._overflow is None:
            return False
        try:
            os.ftruncate(self._descriptor, self._overflow.start)
            with (
                open(self._overflow_descriptor, "rb", closefd=False) as source,
                open(self._descriptor, "ab", closefd=False) as target,
            ):
                source.seek(0)
                shutil.copyfileobj(source, target)
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self._overflow.start)
            return False
        self._end_the_overflow(self._overflow)
        return True

    def _append(self, data: bytes | bytearray) -> int:
        descriptor, written = self._overflow_descriptor if self._overflow else self._descriptor, 0
        try:
            while written < len(data):
                written += os.write(descriptor, data[written:])
            self.problem = None
        except OSError as error:
            self.problem = error.strerror
        return written

    def _overflow_to(self, folder: str | None) -> bool:
        try:
            start = os.fstat(self._descriptor).st_size
            self._overflow_descriptor, name = tempfile.mkstemp(
                prefix="gputui-", suffix=f".{start}", dir=folder
            )
        except OSError:
            return False
        self._overflow = Overflow(Path(name), start)
        try:
            self._link.symlink_to(name)
        except OSError:  # No reader would find it.
            self._end_the_overflow(self._overflow)
        return self._overflow is not None

    def _end_the_overflow(self, overflow: Overflow) -> None:
        self._overflow = None
        os.close(self._overflow_descriptor)
        for path in (self._link, overflow.path):
            with suppress(OSError):
                path.unlink()
