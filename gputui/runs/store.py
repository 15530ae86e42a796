"""The store of runs under $GPUTUI_HOME: creating, finding, renaming and removing them."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from gputui import __version__
from gputui.config import paths
from gputui.config.run_config import Config
from gputui.config.secrets import masked, program_only
from gputui.data.meta import Code, Meta
from gputui.errors import UsageError, suggest
from gputui.events import FORMAT
from gputui.runs.folder import RunFolder, own_files
from gputui.runs.overflow import overflow_of


def root() -> Path:
    return paths.home() / "runs"


def create(
    config: Config,
    name: str | None = None,
    run_id: str | None = None,
    cwd: str | None = None,
    sweep: str | None = None,
    variables: dict[str, str] | None = None,
    takes_typing: bool = False,
    code: Code | None = None,
    within: Path | None = None,
) -> RunFolder:
    """Makes a run's folder.

    Of several nodes that make the same run, the first wins and the others join it.
    """
    config = config.without_secrets()
    if config.notify:
        config = msgspec.structs.replace(config, notify=program_only(config.notify))
    folder = RunFolder((within or root()) / (run_id or os.urandom(4).hex()))
    meta = Meta(
        format=FORMAT,
        id=folder.path.name,
        name=masked(name or config.title),
        created=time.time(),
        gputui=__version__,
        cwd=cwd or os.getcwd(),
        config=config,
        sweep=sweep,
        variables=variables,
        takes_typing=takes_typing,
        code=code or Code(),
    )
    try:
        folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if config.nnodes > 1 or folder.meta_path.exists():
            folder.offer_meta(meta)
        else:
            folder.write_meta(meta)
    except OSError as error:
        if run_id is None:
            shutil.rmtree(folder.path, ignore_errors=True)
        raise UsageError(
            f"Cannot write a run in {root()}: {error.strerror}. Set GPUTUI_HOME to a folder with room."
        ) from None
    if config.nnodes > 1 and config.command and folder.meta.config.command:
        # Each node's command may differ, as in its own --node-rank.
        config = msgspec.structs.replace(config, command=folder.meta.config.command)
    if folder.meta.config != msgspec.structs.replace(config, notify=folder.meta.config.notify):
        raise UsageError(f"Run {run_id} exists, with other settings. Give every node the same, or a new id.")
    return folder


def names() -> list[str]:
    try:
        return os.listdir(root())
    except OSError:
        return []


class UnreadableRun(NamedTuple):
    folder: RunFolder
    reason: str

    @property
    def brief_reason(self) -> str:
        """Without the folder's path, for a row that has its name."""
        return self.reason.replace(f"{self.folder.path}/", "").replace(str(self.folder.path), "It")


def scan() -> tuple[list[RunFolder], list[UnreadableRun]]:
    """The runs that can be read, newest first, and the others."""
    readable, others = [], []
    for name in sorted(names()):
        folder = RunFolder(root() / name)
        if unreadable := why_unreadable(folder):
            others.append(unreadable)
        elif folder.meta_path.exists():
            readable.append(folder)
    return sorted(readable, key=lambda folder: -folder.meta.created), others


def why_unreadable(folder: RunFolder) -> UnreadableRun | None:
    """None also for what is no run at all, or is only just being made."""
    try:
        _ = folder.meta
    except UsageError as error:
        return UnreadableRun(folder, str(error)) if _has_been_a_run(folder) else None
    return None


def _has_been_a_run(folder: RunFolder) -> bool:
    try:
        return any(not path.name.startswith(".") for path in own_files(folder))
    except OSError as error:
        return isinstance(error, PermissionError)


Scan = Callable[[], tuple[list[RunFolder], list[UnreadableRun]]]
"""For many references, pass `functools.cache(scan)`. It then scans once, and only if one of them needs it."""


def find(reference: str, scan: Scan = scan) -> RunFolder:
    """The run with this id, unique prefix or name (the newest that has it), or `last`, or at this path."""
    return matching(reference, scan)[0]


def matching(reference: str, scan: Scan = scan) -> list[RunFolder]:
    """Every run that a reference can mean, newest first. Only a name can mean several."""
    if not reference:
        raise UsageError("The name of the run is empty.")
    if (
        "/" not in reference
        and reference not in (".", "..")
        and _has_been_a_run(RunFolder(root() / reference))
    ):
        return [RunFolder(root() / reference)]
    runs, _ = scan()
    if named := runs[:1] if reference == "last" else [run for run in runs if run.meta.name == reference]:
        return named
    path = Path(os.path.expanduser(reference))
    if "/" in reference or (path / "meta.json").exists():
        return [RunFolder(path.resolve())]
    if not runs:
        raise UsageError("There are no runs yet. Start one with `gputui --preset tiny-gpt`.")
    prefixed = [run for run in runs if run.meta.id.startswith(reference)]
    if len(prefixed) > 1:
        raise UsageError(
            f"'{reference}' starts several ids: {', '.join(run.meta.id for run in prefixed[:5])}."
        )
    if not prefixed:
        known = {"last", *(run.meta.name for run in runs[:10])}
        raise UsageError(f"There is no run '{reference}'. {suggest(reference, known)}")
    return prefixed


def previous(meta: Meta) -> RunFolder | None:
    """The latest earlier run of the same preset, script or file."""
    earlier = (run for run in scan()[0] if run.meta.created < meta.created)
    return next((run for run in earlier if run.meta.config.title == meta.config.title), None)


def rename(folder: RunFolder, name: str) -> None:
    try:
        folder.write_meta(msgspec.structs.replace(folder.meta, name=masked(name)))
        if verdict := folder.stored_verdict():
            folder.write_verdict(verdict)
    except OSError as error:
        raise UsageError(f"Cannot rename {folder.path}: {error.strerror}.") from None


def _is_in_the_store(folder: RunFolder) -> bool:
    return folder.path.parent.resolve() == root().resolve()


def check_removable(folder: RunFolder) -> None:
    if folder.is_live():
        raise UsageError(f"Run {folder.path.name} is still going. Stop it first with `gputui stop`.")
    # Inside the store even a damaged run may go. Outside it, the folder must prove to be a run.
    if not (_is_in_the_store(folder) and _has_been_a_run(folder)):
        _ = folder.meta


def remove(folder: RunFolder) -> list[str]:
    """Removes gputui's files, and the folder if they were all. Returns the names of what is left in it."""
    check_removable(folder)
    try:
        if folder.path.is_symlink():
            folder.path.unlink()
            return []
        paths = own_files(folder)
        # Those of a copy are the original's.
        overflows = [overflow_of(path) for path in paths if _is_in_the_store(folder)]
        for path in [*(overflow.path for overflow in overflows if overflow), *paths]:
            path.unlink(missing_ok=True)
        with suppress(OSError):
            folder.profiles.rmdir()
        left = sorted(os.listdir(folder.path))
        if not left:
            folder.path.rmdir()
    except OSError as error:
        raise UsageError(f"Cannot remove {folder.path}: {error.strerror}.") from None
    return left


def about_what_is_left(folder: RunFolder, left: list[str]) -> str:
    more = f" and {len(left) - 3:,} more" if len(left) > 3 else ""
    return f"{folder.path} stays, with what is not gputui's: {', '.join(left[:3])}{more}."
