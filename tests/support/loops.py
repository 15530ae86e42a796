"""Running the loops of scripts/loops.py bare and watched."""

import csv
import json
import os
import subprocess
import sys

import pytest

from support.commands import SCRIPTS, gputui, strict_json


def watch_loops(folder, device, names):
    """For each loop of scripts/loops.py: what it saw bare and watched, and the rows that were recorded."""
    program = [sys.executable, str(SCRIPTS / "loops.py")]
    env = os.environ | {"GPUTUI_HOME": str(folder), "OMP_NUM_THREADS": "1"}
    bare = subprocess.Popen([*program, folder / "bare", device, *names], env=env, stdout=subprocess.DEVNULL)
    done = gputui("run", "--json", "--", *program, folder / "watched", device, *names, env=env)
    assert (bare.wait(), done.returncode) == (0, 0), done.stderr[-5000:]
    verdict = strict_json(done.stdout)
    rows = list(csv.DictReader(gputui("export", verdict["path"], "--to", "csv").stdout.splitlines()))
    loops = {}
    for lines in zip(
        *((folder / name).read_text().splitlines() for name in ("bare", "watched")), strict=True
    ):
        alone, watched = map(json.loads, lines)
        count = len(watched["loss"])
        loops[watched["name"]], rows = (alone, watched, rows[:count]), rows[count:]
    return verdict, loops, rows


def assert_bystanders_work_as_they_do_bare(device):
    program = [sys.executable, str(SCRIPTS / "bystanders.py"), device]
    with subprocess.Popen(program, stdout=subprocess.PIPE, text=True) as bare:
        done = gputui("run", "--json", "--", *program)
        alone = bare.stdout.read().splitlines()
    assert [line for line in done.stderr.splitlines() if line.startswith(">>")] == alone
    assert ">> freed_after_an_error_in_its_update [True, True] []" in alone
    verdict = strict_json(done.stdout)
    assert (bare.returncode, verdict["status"], verdict["notices"]) == (0, "passed", [])


def assert_recorded_as_it_ran(loop):
    alone, watched, rows = loop
    assert watched == alone
    for name in {"loss", "loss_1", "loss_2", "samples", "mine"} & set(watched):
        assert [float(row[name]) for row in rows] == pytest.approx(watched[name], rel=1e-5, abs=1e-4)
