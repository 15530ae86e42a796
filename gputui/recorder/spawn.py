"""The command line and the environment of a workload."""

import json
import os
import subprocess
from pathlib import Path

from gputui.hardware import host
from gputui.interpreter import PACKAGE, python_module
from gputui.protocol import variables
from gputui.protocol.scratch import ARRIVED_FILE
from gputui.recorder import profilers, torchrun
from gputui.runs.folder import RunFolder


def spawn(folder: RunFolder, node: int, pipe: Path, stdin: int | None) -> "subprocess.Popen[bytes]":
    """Starts it in a process group of its own, as a shell would. A `stdin` of None is the recorder's."""
    config = folder.meta.config
    environment = os.environ | own_variables(folder, pipe) | {"PYTHONUNBUFFERED": "1"}
    environment.pop(variables.INVOCATION, None)
    if config.command:
        command = json.loads(environment.pop(variables.COMMAND))
        path = [str(_probe_folder(pipe.parent)), *filter(None, [environment.get("PYTHONPATH")])]
        environment |= {"PYTHONPATH": os.pathsep.join(path), variables.WATCH: "1"}
        environment[variables.SPEEDUPS] = ",".join(config.speedups)
    else:
        command = [*python_module("gputui.worker"), str(folder.meta_path)]
        environment.pop(variables.WATCH, None)
    if config.nproc:
        command = torchrun.command(config, node, folder.meta.id, command)
        # torchrun would choose one thread, and print a banner about it.
        environment.setdefault("OMP_NUM_THREADS", str(max(host.cores() // config.nproc, 1)))
    command = [*profilers.nsys_prefix(folder, node), *command]
    with folder.output_path(node).open("ab") as output:
        return subprocess.Popen(
            command, stdin=stdin, stdout=output, stderr=output, env=environment, preexec_fn=os.setpgrp
        )


def own_variables(folder: RunFolder, pipe: Path) -> dict[str, str]:
    """The variables that tell any workload about its run."""
    return {variables.PIPE: str(pipe), variables.PROFILE: profilers.options(folder)}


def _probe_folder(scratch: Path) -> Path:
    """Makes the folder for PYTHONPATH, with only gputui in it: our site-packages would shadow the user's."""
    folder = scratch / "path"
    folder.mkdir()
    (scratch / ARRIVED_FILE).write_bytes(b"\n")
    (folder / "gputui").symlink_to(PACKAGE)
    (folder / "sitecustomize.py").symlink_to(PACKAGE / "probe" / "boot.py")
    return folder
