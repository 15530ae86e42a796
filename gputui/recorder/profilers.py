"""What a workload is told about profiling, and running it under Nsight Systems."""

import os
import shutil
from contextlib import suppress

import msgspec

from gputui.runs.folder import RunFolder

PROFILE_VARIABLE = "GPUTUI_PROFILE"
_NSYS = ("profile", "--trace=cuda,nvtx")


def options(folder: RunFolder) -> str:
    """Always given, as a profile can be asked for at any time."""
    config = folder.meta.config
    kind = config.profile.kind or ("python" if os.environ.get("PYINSTRUMENT_PROFILER") == "1" else None)
    # A preset's worker knows better, as its steps depend on its device.
    where = {"kind": kind, "folder": str(folder.profiles), "steps": config.steps if config.command else None}
    return msgspec.json.encode(msgspec.structs.asdict(config.profile) | where).decode()


def nsys_prefix(folder: RunFolder, node: int) -> list[str]:
    if folder.meta.config.profile.kind != "nvtx" or not (nsys := shutil.which("nsys")):
        return []
    with suppress(FileExistsError):
        folder.profiles.mkdir()
    # In a report's name nsys expands patterns that start with a percent sign.
    report = str(folder.profiles / f"nsys-node{node}").replace("%", "%%")
    return [nsys, *_NSYS, "--wait=primary", f"--output={report}"]


def nsys_advice(folder: RunFolder, invocation: str) -> str | None:
    if folder.meta.config.profile.kind != "nvtx" or shutil.which("nsys"):
        return None
    return f"nsys is not on the PATH, so nothing keeps the ranges. Run: nsys {' '.join(_NSYS)} {invocation}"
