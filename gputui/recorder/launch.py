"""Starting a recorder, from the viewer."""

import os
import subprocess
import sys
import threading

from gputui.config.model import Config
from gputui.config.paths import PACKAGE
from gputui.errors import UsageError
from gputui.runs import store
from gputui.runs.folder import RunFolder


def python_module(module: str) -> list[str]:
    """Like `python -m`, but a torch.py or random.py in the working folder cannot shadow the real one."""
    code = (
        f"import sys; sys.path = [p for p in sys.path if p] + [{str(PACKAGE.parent)!r}]; "
        f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    )
    return [sys.executable, "-c", code]


def start(config: Config, name: str | None = None, *, tied: bool = False) -> RunFolder:
    """Makes a run and starts it. It outlives this process, unless it is `tied` to it."""
    folder = store.create(config, name)
    try:
        # Claimed here and handed over, so that the run is live from the moment this returns.
        descriptors = [folder.claim(node=0)]
        if tied:
            # The writing end is never closed: the recorder reads its end of file when this process dies.
            descriptors.append(os.pipe()[0])
        with folder.recorder_log.open("ab") as log:
            process = subprocess.Popen(
                [*python_module("gputui.recorder"), str(folder.path), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,
            )
    except OSError as error:
        raise UsageError(f"Cannot start the recorder in {folder.path}: {error.strerror}.") from None
    for descriptor in descriptors:
        os.close(descriptor)
    threading.Thread(target=process.wait, name="reap-recorder", daemon=True).start()
    return folder
