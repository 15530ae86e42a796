"""Records which code a run starts with: the git commit, uncommitted changes, and a hash of the script."""

import hashlib
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from gputui.analysis.compare.command_lines import SCRIPT_SUFFIXES, programs
from gputui.config.run_config import Config
from gputui.data.meta import Code

GIT_TIMEOUT_S = 2.0
"""For all of git's answers together. What it has not said by then is unknown."""
_LARGEST_FILE_BYTES = 5_000_000
_MAX_CHANGED_FILES = 200
_CODE_SUFFIXES = (*SCRIPT_SUFFIXES, ".yaml", ".yml", ".toml", ".gin", ".cu", ".cuh", ".cpp", ".c", ".h")
_SETTINGS = re.compile(r"(conf|cfg|param|args|setting|experiment).*\.(json|jsonnet|ini|txt)$|\.(cfg|conf)$")
_READ_ONLY_GIT = (
    *("git", "--no-optional-locks", "--literal-pathspecs"),
    *("-c", "core.fsmonitor=false"),  # It would start a daemon or a hook.
    *("-c", "protocol.allow=never"),  # A partial clone would fetch what it lacks.
    # Git LFS would copy a changed file into the repository.
    *("-c", "filter.lfs.process=", "-c", "filter.lfs.clean=", "-c", "filter.lfs.required=false"),
)
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
"""A git hook that starts gputui has these set, for its own repository."""


def code_of(config: Config, cwd: Path) -> Code:
    """The repository is the one that tracks the script, or else that of the working folder."""
    name, script = _script(config, cwd)
    git = _Git()
    root, commit = git.head(cwd)
    if script and not (root and script.is_relative_to(root)) and git.tracks(script):
        root, commit = git.head(script.parent)
    changed = git.changed_files(root) if root else None
    dirty = None if changed is None else bool(changed)
    if root and script and dirty is False and script.is_relative_to(root):
        # Other untracked files are most often outputs, but the commit says nothing of an untracked script.
        tracked = git.tracks(script)
        dirty = None if tracked is None else not tracked
    return Code(
        commit=commit,
        dirty=dirty,
        script=name,
        script_sha256=_sha256(script) if script else None,
        changes_sha256=_changes_sha256(root, changed) if root and changed else None,
    )


class _Git:
    def __init__(self) -> None:
        self._deadline = time.monotonic() + GIT_TIMEOUT_S

    def head(self, folder: Path) -> tuple[Path | None, str | None]:
        """The top of the repository that a folder is in, and its commit."""
        output = self._ask(folder, "rev-parse", "--show-toplevel", "HEAD")
        root, _, commit = (output or "").rstrip("\n").rpartition("\n")
        return (Path(root), commit) if root else (None, None)

    def changed_files(self, root: Path) -> list[str] | None:
        options = ("--porcelain", "-z", "--untracked-files=no", "--no-renames")
        output = self._ask(root, "status", *options)
        return None if output is None else [entry[3:] for entry in output.split("\0") if entry]

    def tracks(self, file: Path) -> bool | None:
        output = self._ask(file.parent, "ls-files", "--", file.name)
        return None if output is None else bool(output)

    def _ask(self, folder: Path, *arguments: str) -> str | None:
        """What git prints, or None if it is missing, fails or takes too long."""
        left_s = self._deadline - time.monotonic()
        if left_s <= 0:
            return None
        environment = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
        try:
            process = subprocess.Popen(
                [*_READ_ONLY_GIT, *arguments],
                cwd=folder,
                env=environment | {"GIT_TERMINAL_PROMPT": "0", "GIT_NO_LAZY_FETCH": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # With no terminal, nothing that it starts can prompt.
            )
        except OSError:
            return None
        try:
            output, _ = process.communicate(timeout=left_s)
        except subprocess.TimeoutExpired:
            with suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate(timeout=0.2)  # One that is stuck on a network disk cannot even die.
            return None
        return os.fsdecode(output) if process.returncode == 0 else None


def _script(config: Config, cwd: Path) -> tuple[str | None, Path | None]:
    """The script as the command names it, and its real path. Of several in a shell's line, the last."""
    if any(word.startswith("cd ") or " cd " in word for word in config.command or ()):
        return None, None  # A file of that name here would not be the one that runs.
    names = programs(config.command) if config.command else [(config.workload or "").rpartition(":")[0]]
    for name in filter(None, reversed(names)):
        for candidate in (name, name.removesuffix(".py") + "/__main__.py"):
            path = Path(os.path.realpath(cwd / candidate))
            content = _content(path)
            if content is not None and (candidate.endswith(SCRIPT_SUFFIXES) or content.startswith(b"#!")):
                return candidate, path
    return None, None


def _changes_sha256(root: Path, changed: list[str]) -> str | None:
    """One hash of the changed files that are code. A tracked log or result changes with each run."""
    names = sorted(name for name in changed if name.endswith(_CODE_SUFFIXES) or _SETTINGS.search(name))
    listing = [f"{name} {_sha256(root / name)}" for name in names[:_MAX_CHANGED_FILES]]
    return hashlib.sha256(os.fsencode("\n".join(listing))).hexdigest() if listing else None


def _sha256(path: Path) -> str | None:
    content = _content(path)
    return None if content is None else hashlib.sha256(content).hexdigest()


def _content(path: Path) -> bytes | None:
    """Reads a regular file only: reading a pipe would take the script away from the job."""
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= _LARGEST_FILE_BYTES:
            return path.read_bytes()
    return None
