"""The viewer's side of starting a run: makes its folder, and starts its recorder and its notifier."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from gputui.config import environment
from gputui.config.run_config import Config
from gputui.config.secrets import MASK, masked
from gputui.data.meta import Meta
from gputui.errors import UsageError
from gputui.interpreter import python_module
from gputui.protocol import variables
from gputui.protocol.trials import TrialOptions
from gputui.recorder.warm import WARM_WORKER
from gputui.runs import store
from gputui.runs.folder import RunFolder
from gputui.runs.provenance import code_of


@dataclass(frozen=True)
class LaunchOptions:
    """How a run is started, beyond its Config: its name, its folders and its part in a series."""

    name: str | None = None
    run_id: str | None = None
    node: int = 0
    cwd: str | None = None
    sweep: str | None = None
    variables: dict[str, str] | None = None
    """The stored variables of a run that is being run again."""
    notify_of_end: Literal["always", "on_failure", "never"] = "always"
    """A repeat or a trial that has others after it is no news."""
    trial: TrialOptions | None = None
    """For a command that must leave no trace. It is not stored, so a run that is started again is real."""
    store: Path | None = None
    """The folder to record in, if the run is not to be among the user's. Git is then not asked about it."""

    @classmethod
    def repeating(cls, meta: Meta) -> "LaunchOptions":
        """The options that start a stored run again, in its folder and with its variables."""
        return cls(meta.name, cwd=meta.cwd, variables=meta.variables)


DEFAULT_OPTIONS = LaunchOptions()
_notifiers: "dict[Path, subprocess.Popen[bytes]]" = {}

Stdin = Literal["empty", "inherited", "typed"]
"""What a command reads: nothing, this process's stdin, or the lines that are typed in the app."""


class Lifeline:
    """A pipe that ties a run to this process. The recorder kills the job when this process dies."""

    def __init__(self) -> None:
        self.theirs, self._ours = os.pipe()
        self._closed = False

    def send(self, signal_number: int) -> None:
        """Has the recorder pass a signal on to the command."""
        if not self._closed:
            with suppress(OSError):
                os.write(self._ours, bytes([signal_number]))

    def close(self) -> None:
        self._closed = True
        os.close(self._ours)


def start(
    config: Config,
    options: LaunchOptions = DEFAULT_OPTIONS,
    *,
    lifeline: Lifeline | None = None,
    stdin: Stdin = "empty",
) -> RunFolder:
    """Makes a run and starts it. Without a `lifeline` it outlives this process."""
    _check_folder(options.cwd)
    if config.command:
        check_command(config.command, options.cwd)
    else:
        stdin = "empty"
    inherited = environment.restored(options.variables)
    notes_code = config.traits.runs_here and options.store is None
    folder = store.create(
        config,
        options.name,
        options.run_id,
        options.cwd,
        options.sweep,
        environment.to_store(inherited),
        takes_typing=stdin == "typed",
        code=code_of(config, Path(options.cwd or os.getcwd())) if notes_code else None,
        within=options.store,
    )
    node = options.node
    if folder.events_path(node).exists() or folder.heartbeat_path(node).exists():
        raise UsageError(f"Node {node} has already joined run {folder.meta.id}. Use another id or node rank.")
    try:
        # Claimed here and handed over, so that the run is live from the moment this returns.
        descriptors = [folder.claim(node)]
        if lifeline:
            descriptors.append(lifeline.theirs)
            folder.hold(node)  # If the run seemed to have ended, this process would end, and the job with it.
        folder.verdict_path.unlink(missing_ok=True)  # The other nodes may have given up waiting for this one.
        arguments, passed = [str(folder.path), *map(str, [node, *descriptors])], _recorder_variables(config)
        if (requests := WARM_WORKER.socket_for(config, inherited)) is not None:
            descriptors.append(requests)
            passed[variables.WARM_WORKER] = str(requests)
        inherited.pop(variables.TRIAL, None)
        if options.trial:
            passed[variables.TRIAL] = options.trial._replace(folder=str(folder.path)).encoded()
            inherited.setdefault("PYTHONHASHSEED", "0")
        if config.notify:
            descriptors.append(_start_notifier(folder, config.notify, options))
            passed[variables.NOTIFIER] = str(descriptors[-1])
        with folder.recorder_log.open("ab") as log:
            process = subprocess.Popen(
                [*python_module("gputui.recorder"), *arguments],
                stdin=None if stdin == "inherited" else subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,
                cwd=options.cwd,
                env=inherited | passed,
            )
    except OSError as error:
        raise UsageError(f"Cannot start the recorder in {folder.path}: {error.strerror}.") from None
    for descriptor in descriptors:
        os.close(descriptor)

    def reap() -> None:
        process.wait()
        if lifeline:
            lifeline.close()

    threading.Thread(target=reap, daemon=True).start()
    return folder


def is_notifying(folder: RunFolder) -> bool:
    """Whether the notifier that this process started for a run is still at work."""
    return folder.path in _notifiers and _notifiers[folder.path].poll() is None


def _start_notifier(folder: RunFolder, command: str, options: LaunchOptions) -> int:
    """Returns the writing end of its pipe, for the recorder."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with folder.recorder_log.open("ab") as log:
        _notifiers[folder.path] = subprocess.Popen(
            [*python_module("gputui.recorder.notifier"), str(folder.path), options.notify_of_end],
            stdin=reading,
            stdout=log,
            stderr=log,
            start_new_session=True,
            cwd=options.cwd,
            env=os.environ | {variables.NOTIFY: command},
        )
    os.close(reading)
    return writing


def _recorder_variables(config: Config) -> dict[str, str]:
    """The variables for the recorder. They carry the command with its secrets, which are never stored."""
    words = [word.replace(config.notify, MASK) if config.notify else word for word in sys.argv[1:]]
    passed = {variables.INVOCATION: shlex.join(["gputui", *masked(words)])[:2000]}
    if config.command:
        passed[variables.COMMAND] = json.dumps(config.command)
    is_masked = config.traits.has_worker and config != config.without_secrets()
    passed[variables.CONFIG] = msgspec.json.encode(config).decode() if is_masked else ""
    return passed


def check_repeatable(config: Config) -> None:
    """Raises UsageError if a stored run cannot be started again."""
    if config.nnodes > 1:
        raise UsageError("A run on several nodes has to be started on each of them.")
    if config.traits.is_attached:
        raise UsageError("gputui did not start this process, so it cannot start it again. Try `gputui run`.")
    if not config.traits.runs_here:
        raise UsageError("This run was read from a file, so there is nothing to start.")
    if any(MASK in str(word) for word in [*(config.command or ()), *config.params.values()]):
        raise UsageError("The run held a secret, which was not stored. Start it from the shell.")


def _check_folder(cwd: str | None) -> None:
    if cwd and not os.path.isdir(cwd):
        raise UsageError(f"The run's working folder, {cwd}, is gone.")


def check_command(command: list[str], cwd: str | None) -> None:
    """Raises UsageError if it cannot be started there."""
    _check_folder(cwd)
    program = os.path.join(cwd or "", command[0]) if "/" in command[0] else command[0]
    if not shutil.which(program):
        script = command[0].endswith(".py") and os.path.isfile(os.path.join(cwd or "", command[0]))
        hint = f" Try `python {command[0]}`." if script else ""
        raise UsageError(f"Cannot run '{command[0]}': it was not found, or is not executable.{hint}")
