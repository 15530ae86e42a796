"""The guard's launcher: confines itself, starts a trial's command, and stays its parent.

Its arguments are `-- COMMAND...`, or `--check FOLDER` to learn whether the kernel can confine one. It then
exits with 0, or with the reason.
"""

from __future__ import annotations

import os
import resource
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NoReturn

from gputui import linux
from gputui.probe.trial.guard import caches
from gputui.protocol import variables
from gputui.protocol.trials import TrialFolder, TrialOptions

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def main(command: list[str]) -> NoReturn:
    options = TrialOptions.decoded(os.environ[variables.TRIAL])
    scratch = os.path.dirname(os.environ[variables.PIPE])
    folder = TrialFolder(scratch)
    options = options._replace(caches=caches.prepare())
    os.environ[variables.TRIAL] = options.encoded()
    os.environ["WANDB_MODE"] = "disabled"
    if not os.environ.get("PYTHONPYCACHEPREFIX"):
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    _move_temporary_files_to(folder.temporary)
    if options.is_confined:
        _confine(command, folder, [scratch, options.folder, *options.caches.values()])
    _wait_for(_spawn(command))


def check(scratch: str) -> NoReturn:
    """Confines a shell that writes a file, which takes all that a trial needs of the kernel."""
    if sys.platform != "linux":
        sys.exit("only Linux can do that")
    from gputui.probe.trial.guard.kernel import landlock

    try:
        landlock.version()
    except OSError as error:
        sys.exit(f"it has no Landlock, which takes Linux 5.13 and may be turned off ({error.strerror})")
    _confine(["/bin/sh", "-c", f": > /{os.path.basename(scratch)}"], TrialFolder(scratch), [scratch])


def _move_temporary_files_to(folder: str) -> None:
    """A job may read data that was staged under $TMPDIR, so the new folder links to what the old holds."""
    usual = tempfile.gettempdir()
    os.makedirs(folder)
    with suppress(OSError):
        for entry in os.listdir(usual):
            if not entry.startswith("gputui-"):
                os.symlink(os.path.join(usual, entry), os.path.join(folder, entry))
    os.environ["TMPDIR"] = folder


def _confine(command: list[str], folder: TrialFolder, writable: list[str]) -> NoReturn:
    from gputui.probe.trial.guard.kernel import landlock
    from gputui.probe.trial.guard.kernel.seccomp import Listener
    from gputui.probe.trial.guard.kernel.supervisor import Supervisor

    writable = [os.path.realpath(path) for path in writable]
    linux.adopt_orphans()  # Most systems let only its ancestors read a process's memory.
    try:
        landlock.restrict_to(writable)
        # The filter is on that thread alone, so this one and the supervisor's stay free of it.
        with ThreadPoolExecutor(1) as filtered:
            listener = filtered.submit(Listener).result()
            threading.Thread(target=Supervisor(listener, folder, writable).serve, daemon=True).start()
            process = filtered.submit(_spawn, command).result()
    except OSError as error:
        sys.exit(f"the kernel refuses Landlock or a seccomp listener ({error.strerror})")
    _wait_for(process)


def _spawn(command: list[str]) -> int:
    try:
        return os.posix_spawnp(command[0], command, os.environ, setsigdef=_IGNORED_BY_PYTHON)
    except OSError as error:
        sys.exit(f"gputui: {command[0]} cannot start: {error.strerror}")


def _wait_for(process: int) -> NoReturn:
    """Ends as that process does."""
    ended, status = os.wait()
    while ended != process:
        ended, status = os.wait()
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    if sys.argv[1] == "--check":
        check(sys.argv[2])
    main(sys.argv[2:])
