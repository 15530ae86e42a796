"""Making, finding and removing runs."""

import os
import shutil
import time
from pathlib import Path

import msgspec

from gputui import __version__
from gputui.config import paths
from gputui.config.run_config import Config
from gputui.config.secrets import masked, program_only
from gputui.data.meta import Code, Meta
from gputui.errors import UsageError, suggest
from gputui.events import FORMAT
from gputui.runs.folder import RunFolder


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
    if config.command:
        params = {key: masked([f"--{key}", value])[1] for key, value in config.params.items()}
        config = msgspec.structs.replace(config, command=masked(config.command), params=params)
    if config.notify:
        config = msgspec.structs.replace(config, notify=program_only(config.notify))
    folder = RunFolder((within or root()) / (run_id or os.urandom(4).hex()))
    meta = Meta(
        format=FORMAT,
        id=folder.path.name,
        name=name or config.title,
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


def scan() -> tuple[list[RunFolder], list[str]]:
    """The runs that can be read, newest first, and what is wrong with each of the others."""
    dated, problems = [], []
    for path in root().glob("*/meta.json"):
        folder = RunFolder(path.parent)
        try:
            dated.append((folder.meta.created, folder))
        except UsageError as error:
            problems.append(str(error))
    return [folder for _, folder in sorted(dated, key=lambda pair: -pair[0])], problems


def find(reference: str) -> RunFolder:
    """The run with this id, unique prefix or name (the newest that has it), or `last`, or at this path."""
    return matching(reference)[0]


def matching(reference: str) -> list[RunFolder]:
    """Every run that a reference can mean, newest first. Only a name can mean several."""
    if not reference:
        raise UsageError("The name of the run is empty.")
    if "/" not in reference and (root() / reference / "meta.json").exists():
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
        raise UsageError(f"'{reference}' starts several ids: {', '.join(r.meta.id for r in prefixed[:5])}.")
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
        folder.write_meta(msgspec.structs.replace(folder.meta, name=name))
        if verdict := folder.stored_verdict():
            folder.write_verdict(verdict)
    except OSError as error:
        raise UsageError(f"Cannot rename {folder.path}: {error.strerror}.") from None


def check_removable(folder: RunFolder) -> None:
    if folder.is_live():
        raise UsageError(f"Run {folder.path.name} is still going. Stop it first with `gputui stop`.")
    # Inside the store even a damaged run may go. Outside it, the folder must prove to be a run.
    if folder.path.parent.resolve() != root().resolve() or not folder.meta_path.exists():
        _ = folder.meta


def remove(folder: RunFolder) -> None:
    check_removable(folder)
    try:
        if folder.path.is_symlink():
            folder.path.unlink()
        else:
            shutil.rmtree(folder.path)
    except OSError as error:
        raise UsageError(f"Cannot remove {folder.path}: {error.strerror}.") from None
