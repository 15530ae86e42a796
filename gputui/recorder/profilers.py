"""What a workload is told about profiling, and running it under Nsight Systems."""

import json
import os
import shutil
from contextlib import suppress

from gputui.protocol.requests import ProfileOptions
from gputui.runs.folder import RunFolder

_NSYS = ("profile", "--trace=cuda,nvtx")


def options(folder: RunFolder) -> str:
    """The profile options as JSON. Every workload gets them, since a profile can be asked for at any time."""
    config = folder.meta.config
    profile = config.profile
    wants_pyinstrument = os.environ.get("PYINSTRUMENT_PROFILER") == "1"
    chosen = ProfileOptions(
        kind=profile.kind or ("python" if wants_pyinstrument else None),
        wait=profile.wait,
        warmup=profile.warmup,
        active=profile.active,
        at_end=profile.at_end,
        operators=profile.operators,
        folder=str(folder.profiles),
        steps=config.steps,  # A preset's worker uses its own number, which depends on its device.
    )
    return json.dumps(chosen)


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
