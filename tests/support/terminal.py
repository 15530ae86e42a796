"""A real pseudo-terminal, whose screen is kept by the emulator pyte."""

import fcntl
import os
import pty
import select
import shlex
import signal
import struct
import subprocess
import termios
import threading

import pyte

from support.commands import GPUTUI
from support.processes import wait_for

KEYS = {"enter": "\r", "escape": "\x1b", "ctrl+p": "\x10", "pageup": "\x1b[5~"}


class PseudoTerminal:
    def __init__(self):
        self._shell = None
        self._lock = threading.Lock()

    def start(self, *arguments, size=(100, 30), job_control=False, redirection=""):
        """Runs gputui in a shell that prints its exit code, and then stays."""
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", size[1], size[0], 0, 0))
        words = shlex.join([*GPUTUI, *map(str, arguments)])
        # Opening it again, in the new session, makes it the controlling terminal.
        setup = f"exec 0<>{os.ttyname(theirs)}; unset COLUMNS LINES; {'set -m' if job_control else 'true'}"
        line = f"{setup}; {words} {redirection}; echo exit code $?; read _"
        self._shell = subprocess.Popen(
            ["sh", "-c", line],
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
            # Under nohup the tests inherit a SIGHUP that is ignored, and a login's shell does not.
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
            env=os.environ | {"TERM": "xterm-256color"},
        )
        os.close(theirs)
        self._screen = pyte.Screen(*size)
        self._closing = threading.Event()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def shell_pid(self):
        return self._shell.pid

    def screen(self):
        with self._lock:
            return "\n".join(self._screen.display)

    def press(self, *keys):
        """Sends keys, or any text, in one burst."""
        os.write(self._ours, "".join(KEYS.get(key, key) for key in keys).encode())

    def expect(self, *texts, timeout=180):
        """Waits until the screen has all the texts at once. A frame may arrive in several parts."""

        def complete_screen():
            screen = self.screen()
            return screen if all(text in screen for text in texts) else None

        return wait_for(complete_screen, timeout, self.screen)

    def hang_up(self):
        """Closes the terminal, as a lost connection does."""
        if self._shell:
            self._closing.set()
            self._reader.join()
            os.close(self._ours)
            self._shell.wait(60)
            self._shell = None

    def _read(self):
        stream = pyte.ByteStream(self._screen)
        while not self._closing.is_set():
            if select.select([self._ours], [], [], 0.05)[0]:
                try:
                    data = os.read(self._ours, 1 << 16)
                except OSError:  # Every process on it has ended.
                    return
                with self._lock:
                    stream.feed(data)
