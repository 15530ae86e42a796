"""The recorder's part in confining a trial of `tune` or `fit`: disk space, clean-up and explaining errors."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from gputui.errors import UsageError
from gputui.interpreter import python_module
from gputui.protocol.trials import OutsideWrite, TrialFolder
from gputui.runs.tail import Tail
from gputui.units import GB

LAUNCHER = python_module("gputui.probe.trial.guard.launcher", is_bare=True)
_MIN_FREE_BYTES = GB
_LAST_WRITES_BYTES = 100_000
_ABOUT_A_FILE = re.compile(
    r"(?i)no such file|not found|not exist|permission denied|not permitted|bad file descriptor|os error"
    r"|errno|unable to open|(can ?not|can't|could not|couldn't|failed to) (open|create|find|read|write|stat)"
)
_A_PATH = re.compile(r"[^\s'\"‘’`:,()\[\]]+")


def can_confine(*, may_go_without: bool) -> bool:
    """Raises UsageError if the kernel cannot, and the user has not accepted that."""
    if (reason := _why_the_kernel_cannot_confine()) and not may_go_without:
        raise UsageError(
            f"This system cannot keep a trial from your files: {reason}. With --unconfined, `tune` and "
            "`fit` run all the same. What Python writes is then still kept apart, but a shell or a compiled "
            "library changes your real files."
        )
    return reason is None


@cache
def _why_the_kernel_cannot_confine() -> str | None:
    with tempfile.TemporaryDirectory(prefix="gputui-") as scratch:
        done = subprocess.run([*LAUNCHER, "--check", scratch], capture_output=True, text=True, check=False)
    return done.stderr.strip().rpartition("\n")[2] or "its check was killed" if done.returncode else None


class GuardedTrial:
    def __init__(self, scratch: Path, command: list[str]) -> None:
        self._scratch, self._folder, self._command = scratch, TrialFolder(str(scratch)), command
        self._least_free_bytes = min(_MIN_FREE_BYTES, shutil.disk_usage(scratch).free / 2)

    def why_it_must_end(self) -> str | None:
        """What it writes was meant for another disk, and others need the temporary folder too."""
        with suppress(OSError):
            if shutil.disk_usage(self._scratch).free < self._least_free_bytes:
                return (
                    f"The trial was ended as {self._scratch.parent}, where its writes go, is nearly full. "
                    "Set TMPDIR to a folder with more room."
                )
        return None

    def explain(self, final_output: str) -> str | None:
        """Which write has ended a trial, if one has, and what to do. `final_output` are its errors."""
        lines = final_output.strip().splitlines()
        errors = [line for line in lines if _ABOUT_A_FILE.search(line)]
        words = {
            word for line in [*errors, *lines[-1:]] for word in _A_PATH.findall(line) if word.strip("./")
        }
        paths, writes = set(map(os.path.abspath, words)), self._latest_writes()
        # The likeliest first. A library's error may well name no path.
        suspects = [write for write in writes if write.path in paths or os.path.basename(write.path) in words]
        suspects += [_write_of(path, writes) for path in sorted(paths) if errors and self._is_new(path)]
        names_another_path = any("/" in word for line in errors for word in _A_PATH.findall(line))
        may_be_any = not names_another_path and (errors or "Traceback" not in final_output)
        suspects += [write for write in writes if may_be_any or write.was_refused]
        write = next(iter(suspects), None)
        if write is None:
            return None
        if write.was_refused:
            what = f"{write.program} was not allowed to write {write.path}, as this is only a trial."
        else:
            what = (
                f"{write.program} wrote {write.path}. A trial's writes are kept apart from your files, where "
                "only Python can read them back."
            )
        if write.program.lower().startswith(("python", "pypy")):
            instead = "Write it under $TMPDIR, or skip that where GPUTUI_TRIAL is set."
        else:
            instead = "Do that step first, and give only the training command, as in `-- python train.py`."
        return f"{what} {instead} `gputui run -- {shlex.join(self._command)}` runs it on your real files."

    def clean_up(self) -> None:
        """Removes what it has left in /dev/shm."""
        with suppress(OSError):
            for path in set(Path(self._folder.shared_memory).read_bytes().split(b"\0")[:-1]):
                with suppress(OSError):
                    os.unlink(path)

    def _latest_writes(self) -> list[OutsideWrite]:
        """The latest first."""
        writes = []
        for line in Tail(Path(self._folder.outside_writes)).last_text(_LAST_WRITES_BYTES).splitlines():
            with suppress(ValueError, TypeError):  # The first and the last may be cut.
                writes.append(OutsideWrite(*json.loads(line)))
        return writes[::-1]

    def _is_new(self, path: str) -> bool:
        """Whether only the overlay has it."""
        return os.path.lexists(self._folder.written + path) and not os.path.lexists(path)


def _write_of(path: str, writes: list[OutsideWrite]) -> OutsideWrite:
    """Python's own writes are not noted, nor those into a folder that another program has just made."""
    is_in_a_new_folder = any(Path(path).is_relative_to(write.path) for write in writes)
    return OutsideWrite("A program" if is_in_a_new_folder else "Python", path, False)
