"""Builds a job's command line and environment, under torchrun or Nsight Systems if needed, and starts it."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from gputui.config.run_config import Config
from gputui.interpreter import PACKAGE, python_module
from gputui.protocol import resources, variables
from gputui.protocol.requests import ProfileOptions
from gputui.protocol.scratch import STARTUP_FOLDER
from gputui.recorder.job import trial_guard
from gputui.runs.folder import RunFolder

_NSYS = ("profile", "--trace=cuda,nvtx")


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
        command = _under_torchrun(config, node, folder.meta.id, command)
        # torchrun would choose one thread, and print a banner about it.
        environment.setdefault("OMP_NUM_THREADS", str(max(resources.cores() // config.nproc, 1)))
    command = [*_nsys_prefix(folder, node), *command]
    if variables.TRIAL in environment:
        command = [*trial_guard.LAUNCHER, "--", *command]
    return subprocess.Popen(
        command, stdin=stdin, stdout=output, stderr=output, env=environment, preexec_fn=os.setpgrp
    )


def own_variables(folder: RunFolder, pipe: Path) -> dict[str, str]:
    """The variables that tell any workload about its run."""
    config = {variables.CONFIG: os.environ.get(variables.CONFIG, "")}
    return {variables.PIPE: str(pipe), variables.PROFILE: _profile_options(folder), **config}


def _under_torchrun(config: Config, node: int, run_id: str, worker: list[str]) -> list[str]:
    # With no options, a free port on loopback, so that several runs can share a machine.
    alone = {"rdzv-backend": "c10d", "rdzv-endpoint": "127.0.0.1:0", "local-addr": "127.0.0.1"}
    options = {"nproc-per-node": config.nproc, "nnodes": config.nnodes, "node-rank": node, "rdzv-id": run_id}
    options |= config.rendezvous or alone
    flags = [f"--{name}={value}" for name, value in options.items()]
    return [*python_module("torch.distributed.run"), *flags, "--max-restarts=0", "--no-python", *worker]


def _profile_options(folder: RunFolder) -> str:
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


def _nsys_prefix(folder: RunFolder, node: int) -> list[str]:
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
