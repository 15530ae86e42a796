"""Fork servers, by which tests share one import of gputui or of torch.

In a test that is marked `forks("gputui", "torch")`, a Python that would import one of these asks that server
for a fork instead. The fork runs the program with the same arguments, variables, folder and descriptors, and
the Python that asked only waits for it:

    pytest ── python train.py, which waits (startup/sitecustomize.py)
       └───── server (server.py) ── keeper ── fork, which runs train.py

The marker that is nearest to a test counts. Leave a word out of it where the test is about any of these:

- The process tree: stops, orphans, and a job's RAM and CPU. A fork does not descend from the Python that
  asked for it, and only SIGINT and SIGTERM are passed on.
- The start: what gets imported, and in which order. The probe comes to a fork after torch's compiler and the
  libraries, and variables that they read on import have no effect.
- The kernel's guard, which a fork escapes. So a trial of `tune` or `fit` is a fork only with "trials".
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

STARTUP = Path(__file__).with_name("startup")
SERVER = Path(__file__).with_name("server.py")

USES = {
    "gputui": ("FORKS_OF_GPUTUI", "gputui"),  # The command line without a terminal, and the recorder.
    "torch": ("FORKS_OF_TORCH", "torch"),  # Scripts that import torch, torchrun, and a preset's worker.
    "libraries": ("FORKS_OF_TORCH", "libraries"),  # The same, with transformers and Lightning.
    "trials": ("FORKS_FOR_TRIALS", "torch"),
}
"""For each word of the marker: the variable that tells a Python of a server, and that server's name."""


class ForkServers:
    """Starts each server when it is first needed."""

    def __init__(self, folder):
        self._folder = folder
        self._environment = os.environ | {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        self._processes = []
        self._addresses = {}

    def address_of(self, name):
        """Empty if its imports cannot be forked here. Each Python then runs its program itself."""
        if name not in self._addresses:
            self._addresses[name] = self._start(name) if sys.platform == "linux" else ""
        return self._addresses[name]

    def stop(self):
        for process in self._processes:
            process.communicate()

    def _start(self, name):
        address = str(self._folder / name)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen()
            # Through exec its frames have no file, so that gputui does not take them for the user's code.
            code = f"exec(open({str(SERVER)!r}).read())"
            process = subprocess.Popen(
                [sys.executable, "-c", code, name, str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                cwd=self._folder,
                env=self._environment,
            )
        self._processes.append(process)
        return address if b"ready\n" in process.stdout else ""
