"""Ranking from the command line and in the app."""

import sys
from pathlib import Path

import pytest

from gputui.runs.run_list import RunList
from gputui.tui.app import GpuTui
from gputui.tui.screens.runs import RunsScreen
from support.commands import gputui, strict_json
from support.screens import sees

pytestmark = pytest.mark.forks("gputui")

JOB = """
import sys
lr = float(sys.argv[1])
for step in range(1, 9):
    print(f"step {step} loss {1 / (lr * step)} val_loss {1 + abs(lr - 2) + abs(step - 4)}")
"""


@pytest.fixture
def sweep():
    Path("job.py").write_text(JOB)
    command = ["--", sys.executable, "job.py", "{lr}"]
    return lambda *options: gputui("sweep", "--repeat", "1", "--vary", "lr=1,2,4", *options, *command)


def test_a_sweep_with_an_unknown_metric_loses_nothing(sweep):
    done = sweep("--json", "--by", "bleu")
    document = strict_json(done.stdout)
    assert (
        done.returncode == 2 and "The sweep goes on" in done.stderr and "Choose from: val_loss" in done.stderr
    )
    assert document["best"] is None and len(document["groups"]) == 3
    again = done.stderr.rpartition("`gputui ")[2].partition(" NAME`")[0].split()
    assert strict_json(gputui(*again, "eval/loss", "--json").stdout)["best"] == "lr=2"
    assert gputui(*again, "loss").stdout.splitlines()[1].split()[1] == "lr=4"


async def test_a_key_ranks_runs_and_overlays_the_metric(sweep):
    assert "lr=2 is best" in sweep().stdout
    async with GpuTui(screen=lambda: RunsScreen(RunList())).run_test(size=(80, 24)) as pilot:
        await sees(pilot, "val_loss")
        await pilot.press("k")
        await sees(pilot, "Rank by")
        await pilot.press("enter")
        screen = await sees(pilot, "by val_loss, lowest first")
        assert screen.index("lr=2") < screen.index("lr=1") < screen.index("lr=4")
        await pilot.press("space", "space", "space", "c")
        assert "1.000 best" in await sees(pilot, "─ val_loss ─")
        await pilot.press("k")
        await sees(pilot, "Rank by")
        await pilot.press(*"loss", "tab")
        await pilot.press("enter")
        assert "0.1250 best" in await sees(pilot, "highest loss is best")
