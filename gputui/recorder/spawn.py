"""The command line and the environment of a workload."""

import json
import os
import subprocess
from pathlib import Path

from gputui.config import machine
from gputui.config.paths import PACKAGE
from gputui.recorder import profilers, torchrun
from gputui.recorder.launch import COMMAND_VARIABLE, INVOCATION_VARIABLE, python_module
from gputui.recorder.pipe import PIPE_VARIABLE
from gputui.runs.folder import RunFolder


def spawn(folder: RunFolder, node: int, pipe: Path) -> "subprocess.Popen[bytes]":
    config = folder.meta.config
    environment = os.environ | {PIPE_VARIABLE: str(pipe), "PYTHONUNBUFFERED": "1"}
    environment[profilers.PROFILE_VARIABLE] = profilers.options(folder)
    environment.pop(INVOCATION_VARIABLE, None)
    if config.command:
        command = json.loads(environment.pop(COMMAND_VARIABLE))
        path = [str(_probe_folder(pipe.parent)), *filter(None, [environment.get("PYTHONPATH")])]
        environment |= {"PYTHONPATH": os.pathsep.join(path), "GPUTUI_WATCH": "1"}
    else:
        command = [*python_module("gputui.worker"), str(folder.meta_path)]
        environment.pop("GPUTUI_WATCH", None)
    if config.nproc:
        command = torchrun.command(config, node, folder.meta.id, command)
        # torchrun would choose one thread, and print a banner about it.
        environment.setdefault("OMP_NUM_THREADS", str(max(machine.cores() // config.nproc, 1)))
    command = [*profilers.nsys_prefix(folder, node), *command]
    with folder.output_path(node).open("ab") as output:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )


def _probe_folder(scratch: Path) -> Path:
    """Only the probe goes on the path. gputui's whole site-packages would shadow the user's own."""
    folder = scratch / "path"
    folder.mkdir()
    (folder / "gputui").symlink_to(PACKAGE)
    (folder / "sitecustomize.py").symlink_to(PACKAGE / "probe" / "boot.py")
    return folder
