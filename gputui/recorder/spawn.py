"""The command line and the environment of a workload."""

import json
import os
import subprocess
from pathlib import Path

from gputui.interpreter import PACKAGE, python_module
from gputui.protocol import resources, variables
from gputui.protocol.scratch import STARTUP_FOLDER
from gputui.recorder import guarded, profilers, torchrun
from gputui.runs.folder import RunFolder


def spawn(
    folder: RunFolder, node: int, pipe: Path, stdin: int | None, output: int
) -> "subprocess.Popen[bytes]":
    """Starts it in a process group of its own, as a shell would. A `stdin` of None is the recorder's."""
    config = folder.meta.config
    environment = os.environ | own_variables(folder, pipe) | {"PYTHONUNBUFFERED": "1"}
    environment.pop(variables.INVOCATION, None)
    if config.command:
        command = json.loads(environment.pop(variables.COMMAND))
        path = [str(PACKAGE / STARTUP_FOLDER), *filter(None, [environment.get("PYTHONPATH")])]
        environment |= {"PYTHONPATH": os.pathsep.join(path), variables.WATCH: "1"}
        environment[variables.SPEEDUPS] = ",".join(config.speedups)
    else:
        command = [*python_module("gputui.worker"), str(folder.meta_path)]
        environment.pop(variables.WATCH, None)
    if config.nproc:
        command = torchrun.command(config, node, folder.meta.id, command)
        # torchrun would choose one thread, and print a banner about it.
        environment.setdefault("OMP_NUM_THREADS", str(max(resources.cores() // config.nproc, 1)))
    command = [*profilers.nsys_prefix(folder, node), *command]
    if variables.TRIAL in environment:
        command = [*guarded.LAUNCHER, "--", *command]
    return subprocess.Popen(
        command, stdin=stdin, stdout=output, stderr=output, env=environment, preexec_fn=os.setpgrp
    )


def own_variables(folder: RunFolder, pipe: Path) -> dict[str, str]:
    """The variables that tell any workload about its run."""
    config = {variables.CONFIG: os.environ.get(variables.CONFIG, "")}
    return {variables.PIPE: str(pipe), variables.PROFILE: profilers.options(folder), **config}
