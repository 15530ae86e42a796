"""Running gputui as a user would, and reading what it prints."""

import csv
import json
import subprocess
import sys
from pathlib import Path

from gputui.interpreter import python_module

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).parents[1] / "scripts"
SCRIPTED_NVML = Path(__file__).parents[1] / "scripted"
GPUTUI = python_module("gputui")
SMALL = {"layers": 1, "width": 32, "heads": 2, "seq_len": 16, "batch_size": 8, "lr": "1e-2"}


def sets(**settings):
    return [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]


def tiny(steps=120, **settings):
    """The arguments of a run on the CPU that takes a moment and passes."""
    settings = SMALL | {"checks.max_loss_ratio": 0.8} | settings
    return ["--preset", "tiny-gpt", "--device", "cpu", "--steps", str(steps), *sets(**settings)]


def gputui(*arguments, timeout=900, **options):
    command = [*GPUTUI, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False, **options)


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


def verdict_of(*arguments, code=None):
    done = (
        gputui("--json", *arguments)
        if str(arguments[0]).startswith("-")
        else gputui(arguments[0], "--json", *arguments[1:])
    )
    assert done.stdout, done.stderr
    verdict = strict_json(done.stdout)
    assert code in (None, done.returncode), (done.returncode, done.stdout[:3000], done.stderr[-3000:])
    return verdict


def script(name, *arguments):
    """The end of a command line that runs one of tests/scripts."""
    return ["--", sys.executable, str(SCRIPTS / f"{name}.py"), *map(str, arguments)]


def torchrun(ranks):
    """The start of a command line that runs a script on ranks that meet on a free port."""
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["--", sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *options]


def findings_of(verdict):
    return {finding["kind"]: finding["what"] for finding in verdict["findings"]}


def statuses(verdict):
    return {check["name"]: check["status"] for check in verdict["checks"]}


def series_of(verdict):
    rows = list(csv.DictReader(gputui("export", verdict["path"], "--to", "csv").stdout.splitlines()))
    return {key: [float(row[key]) for row in rows if row[key]] for key in rows[0]}
