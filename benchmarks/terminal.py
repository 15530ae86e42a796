"""A program on a terminal of its own, and when things appear on it."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
import time

import psutil


class Screen:
    def __init__(self, command: list[str], columns: int = 160, rows: int = 45) -> None:
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        env = os.environ | {"TERM": "xterm-256color", "COLUMNS": str(columns), "LINES": str(rows)}
        self._since = time.perf_counter()
        self._child = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
        os.close(theirs)
        self.process = psutil.Process(self._child.pid)

    def __enter__(self) -> "Screen":
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        self._child.wait()
        os.close(self._ours)

    def press(self, keys: str) -> None:
        self._since = time.perf_counter()
        os.write(self._ours, keys.encode())

    def seconds_to(self, text: str) -> float:
        """From the start, or from the last key."""
        seen = b""
        while text.encode() not in seen:
            if not select.select([self._ours], [], [], 120)[0]:
                raise SystemExit(f"'{text}' never appeared.")
            seen = seen[-100:] + os.read(self._ours, 1 << 20)
        return time.perf_counter() - self._since

    def watch(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if select.select([self._ours], [], [], left)[0]:
                os.read(self._ours, 1 << 20)

    def cpu_pct(self, seconds: float, *others: psutil.Process) -> list[float]:
        """Of a core, for this program and for the others."""
        processes = [self.process, *others]
        for process in processes:
            process.cpu_percent()
        self.watch(seconds)
        return [process.cpu_percent() for process in processes]

    def peak_mb(self) -> float:
        with open(f"/proc/{self.process.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6
