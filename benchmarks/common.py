"""Driving gputui from a benchmark, through its command line."""

import csv
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

GPUTUI = [sys.executable, "-m", "gputui"]


@contextmanager
def scratch_home() -> Iterator[None]:
    """Keeps a benchmark's runs out of the user's own, unless BENCHMARK_HOME names a place for them."""
    with tempfile.TemporaryDirectory() as home:
        os.environ["GPUTUI_HOME"] = os.environ.get("BENCHMARK_HOME", home)
        # Installed, gputui has its bytecode.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        yield


def gputui(*arguments: str, cwd: os.PathLike | None = None, shows_progress: bool = False) -> str:
    streams = {"stdout": subprocess.PIPE, "stderr": None if shows_progress else subprocess.PIPE}
    done = subprocess.run([*GPUTUI, *arguments], **streams, text=True, check=False, cwd=cwd)
    if done.returncode > 1:
        said = f"{(done.stderr or '')[-3000:]}{done.stdout[:1000]}"
        raise SystemExit(f"gputui {' '.join(arguments)} failed:\n{said}")
    return done.stdout


def run_preset(name: str, **settings: object) -> tuple[dict[str, Any], dict[str, list[float]]]:
    """The verdict, and each series."""
    verdict = json.loads(gputui("--preset", name, "--json", *(f"--set={k}={v}" for k, v in settings.items())))
    rows = list(csv.DictReader(gputui("export", verdict["id"], "--to", "csv").splitlines()))
    return verdict, {key: [float(row[key]) for row in rows if row[key]] for key in rows[0]}
