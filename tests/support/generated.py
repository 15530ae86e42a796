"""Running the loops of scripts/generated.py bare and watched, and what must be true of them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from gputui.protocol.series import StepSeries
from gputui.runs import store
from gputui.runs.run import Run
from support.commands import SCRIPTS, verdict_of


def watch_generated(device, health, seeds):
    """The verdict, the run, and what each loop saw. That is asserted to be the same, bit for bit, as bare."""
    program, rest = [sys.executable, str(SCRIPTS / "generated.py")], [device, health, *map(str, seeds)]
    bare, watched = Path(f"bare-{health}-{seeds[0]}"), Path(f"watched-{health}-{seeds[0]}")
    with subprocess.Popen([*program, bare, *rest]) as alone:
        verdict = verdict_of("run", "--", *program, watched, *rest)
    assert (alone.returncode, verdict["command_exit_code"]) == (0, 0), verdict["headline"]
    loops = [json.loads(line) for line in watched.read_text().splitlines()]
    assert loops == [json.loads(line) for line in bare.read_text().splitlines()]
    assert len(loops) == len(seeds)
    return verdict, Run(store.find(verdict["id"])), loops


def assert_healthy_loops_pass_with_their_own_losses(device, seeds):
    verdict, run, loops = watch_generated(device, "healthy", seeds)
    assert verdict["status"] == "passed", verdict["headline"]
    recorded = run.lead.series[StepSeries.LOSS].y.tolist()
    for loop in loops:
        own = [float(loss) for loss in loop["losses"]]
        seen, recorded = recorded[: len(own)], recorded[len(own) :]
        if loop["plan"]["threads"] > 1:
            seen, own = sorted(seen), sorted(own)
        assert seen == pytest.approx(own, rel=1e-4), (loop["seed"], loop["plan"])
    assert recorded == []


def assert_every_nan_is_seen(device, seeds):
    """Each loop runs in a process of its own, and each process reports its first NaN."""
    verdict, run, loops = watch_generated(device, "nan", seeds)
    assert (verdict["status"], verdict["cause"]["kind"]) == ("failed", "nan")
    for loop, account in zip(loops, run.accounts, strict=True):
        seen = any(account.began <= record.t <= account.t for record in run.non_finite)
        assert seen, (loop["seed"], loop["plan"])
