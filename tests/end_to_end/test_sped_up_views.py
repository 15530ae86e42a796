"""What the app and the headless view show of speed-ups, and the key that asks for them."""

import sys

import pytest

from gputui.cli import headless
from gputui.runs import store
from gputui.runs.folder import RunFolder
from gputui.tui.app import GpuTui
from support.recordings import recording
from support.screens import sees, until
from support.sped_up import sped_up_run

SMALLEST = (80, 24)


async def test_f_on_a_verdict_asks_and_runs_the_command_again_with_auto():
    def say_what_it_got(config):
        code = "import os; print('got', os.environ['GPUTUI_SPEEDUPS'])"
        config.update(command=[sys.executable, "-c", code], speedups=["bf16"])

    async with GpuTui(recording("script-slow-data", config=say_what_it_got)).run_test(size=SMALLEST) as pilot:
        assert "f faster" in await sees(pilot, "runs it again with --speedups auto")
        await pilot.press("f")
        await sees(pilot, "again, with --speedups auto?")
        await pilot.press("y")
        await until(pilot, lambda: len(store.scan()[0]) == 2 and not store.find("last").is_live())
    assert store.find("last").output_path(0).read_text() == "got auto,bf16\n"


@pytest.mark.parametrize("asked", [["auto"], []])
async def test_a_verdict_has_the_gain_and_does_not_offer_auto_again(asked):
    async with GpuTui(sped_up_run(asked=asked)).run_test(size=SMALLEST) as pilot:
        await sees(pilot, "6.4× faster: 1,060 → 165 ms a step")
        assert "f faster" not in await sees(pilot, "r again")


async def test_a_preset_is_not_offered_auto():
    async with GpuTui(recording("qwen-eager")).run_test(size=SMALLEST) as pilot:
        assert "f faster" not in await sees(pilot, "r again")


async def test_the_live_screen_marks_where_a_speed_up_began():
    async with GpuTui(sped_up_run(began={"replay": 20}, has_ended=False)).run_test(size=SMALLEST) as pilot:
        await sees(pilot, "╎replay")


def test_the_headless_view_says_once_where_each_began(monkeypatch, capfd):
    folder, answers = sped_up_run(has_ended=False), iter([True] * 20)
    monkeypatch.setattr(RunFolder, "is_live", lambda folder: next(answers, False))
    headless.follow(folder, 0, as_json=False)
    said = [line[2:] for line in capfd.readouterr().err.splitlines() if "began" in line]
    assert said == ["no_checkpointing began at step 50.", "replay began at step 60."]
