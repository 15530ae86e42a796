"""Timing one of the scripts in benchmarks/scripts while nothing watches it, with or without speed-ups."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
OPTIMIZERS = {"gan": 2}
TIMED_MS, MOST_STEPS = 2000, 900
"""A run takes about so long, within the first of the CNN's epochs."""
WHOLE_EPOCHS = 48
"""The stopwatch times the last two thirds of a run, and the GAN's epochs have 16 steps."""


def copy_script(name: str, folder: Path) -> Path:
    return Path(shutil.copy(HERE / "scripts" / f"{name}.py", folder))


def sped_up_copy(script: Path, code: str) -> Path:
    """Writes a copy of the script that starts with the lines that tune has printed."""
    copy = script.with_name("sped_up.py")
    copy.write_text(f"{code}\n{script.read_text()}")
    return copy


def steps_for(step_ms: float, at_least: int) -> int:
    steps = max(at_least, min(TIMED_MS / step_ms, MOST_STEPS))
    return WHOLE_EPOCHS * math.ceil(steps / WHOLE_EPOCHS)


class BareRun:
    """A script that makes its first steps at once, and then waits to be timed."""

    def __init__(self, name: str, script: Path, steps: int) -> None:
        command = [sys.executable, HERE / "stopwatch.py", str(steps), str(OPTIMIZERS.get(name, 1)), script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(command, cwd=script.parent, text=True, **pipes)

    def wait_until_warm(self) -> None:
        if self._process.stdout.readline() != "warm\n":
            raise SystemExit(f"{self._process.args[-1]} did not get through its first steps.")

    def figures(self) -> dict:
        print(file=self._process.stdin, flush=True)
        figures = json.loads(self._process.stdout.readline())
        self._process.wait()
        return figures
