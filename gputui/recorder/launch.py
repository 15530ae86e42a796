"""Starting a recorder, from the viewer."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass

from gputui.config.model import Config
from gputui.config.paths import PACKAGE
from gputui.config.secrets import MASK, masked
from gputui.errors import UsageError
from gputui.runs import store
from gputui.runs.folder import RunFolder

COMMAND_VARIABLE = "GPUTUI_COMMAND"
INVOCATION_VARIABLE = "GPUTUI_INVOCATION"


def python_module(module: str) -> list[str]:
    """Like `python -m`, but a torch.py or random.py in the working folder cannot shadow the real one."""
    code = (
        f"import sys; sys.path = [p for p in sys.path if p] + [{str(PACKAGE.parent)!r}]; "
        f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    )
    return [sys.executable, "-c", code]


@dataclass(frozen=True)
class Placement:
    """Where a run is recorded and where it works."""

    name: str | None = None
    run_id: str | None = None
    node: int = 0
    cwd: str | None = None
    sweep: str | None = None


HERE = Placement()


def start(config: Config, placement: Placement = HERE, *, tied: bool = False) -> RunFolder:
    """Makes a run and starts it. It outlives this process, unless it is `tied` to it."""
    if placement.cwd and not os.path.isdir(placement.cwd):
        raise UsageError(f"The run's working folder, {placement.cwd}, is gone.")
    if config.command:
        _check_command(config.command, placement.cwd)
    folder, node = (
        store.create(config, placement.name, placement.run_id, placement.cwd, placement.sweep),
        placement.node,
    )
    if folder.events_path(node).exists() or folder.heartbeat_path(node).exists():
        raise UsageError(f"Node {node} has already joined run {folder.meta.id}. Use another id or node rank.")
    try:
        # Claimed here and handed over, so that the run is live from the moment this returns.
        descriptors = [folder.claim(node)]
        if tied:
            # The recorder reads the end of this pipe when this process dies.
            theirs, lifeline = os.pipe()
            descriptors.append(theirs)
        with folder.recorder_log.open("ab") as log:
            process = subprocess.Popen(
                [*python_module("gputui.recorder"), str(folder.path), *map(str, [node, *descriptors])],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,
                cwd=placement.cwd,
                env=os.environ | _handed_over(config),
            )
    except OSError as error:
        raise UsageError(f"Cannot start the recorder in {folder.path}: {error.strerror}.") from None
    for descriptor in descriptors:
        os.close(descriptor)

    def reap() -> None:
        process.wait()
        if tied:
            os.close(lifeline)

    threading.Thread(target=reap, daemon=True).start()
    return folder


def _handed_over(config: Config) -> dict[str, str]:
    """Not through the run folder, which holds a command only with its secrets masked."""
    variables = {INVOCATION_VARIABLE: shlex.join(["gputui", *masked(sys.argv[1:])])[:2000]}
    return variables | ({COMMAND_VARIABLE: json.dumps(config.command)} if config.command else {})


def check_repeatable(config: Config) -> None:
    """For the configuration of a stored run."""
    if config.nnodes > 1:
        raise UsageError("A run on several nodes has to be started on each of them.")
    if config.file:
        raise UsageError("This run was read from a file, so there is nothing to start.")
    if any(MASK in word for word in config.command or ()):
        raise UsageError("The command held a secret, which was not stored. Start it from the shell.")


def _check_command(command: list[str], cwd: str | None) -> None:
    program = os.path.join(cwd or "", command[0]) if "/" in command[0] else command[0]
    if not shutil.which(program):
        script = command[0].endswith(".py") and os.path.isfile(program)
        hint = f" Try `python {command[0]}`." if script else ""
        raise UsageError(f"Cannot run '{command[0]}': it was not found, or is not executable.{hint}")
