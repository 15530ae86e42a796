"""The app, by keyboard."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from gputui.config import presets
from gputui.config.resolve import resolve
from gputui.recorder import launch
from gputui.runs import store
from gputui.runs.run import Run
from gputui.tui.app import GpuTui
from support.commands import SCRIPTS, SMALL
from support.recordings import command, recording, rewriting
from support.screens import sees, shown, until

pytestmark = pytest.mark.forks("gputui", "torch")


def endless():
    changes = {key: str(value) for key, value in SMALL.items()} | {"steps": "1e8"}
    return launch.start(resolve(presets.load("tiny-gpt"), changes, "cpu"))


@pytest.mark.forks()
async def test_edit_start_watch_and_get_a_verdict(plant, warm_worker):
    plant("wait_for_file('go on'); os.remove('go on')", step=5)
    async with GpuTui(device="cpu").run_test(size=(80, 24)) as pilot:
        await sees(pilot, "steps 250")
        await pilot.press("e", *"many", "enter")
        await sees(pilot, "steps must be a whole number, not 'many'")
        await pilot.press("ctrl+u", *"12", "down", "down", "0", "enter")
        assert "lr 0*" in await sees(pilot, "steps 12*")
        await pilot.press("enter")
        await sees(pilot, "4/12")
        Path("go on").touch()
        assert "The loss check failed" in await sees(pilot, "✗ FAIL")
        await pilot.press("r")
        await sees(pilot, "4/12")
        Path("go on").touch()
        await sees(pilot, "Verdict")
        await pilot.press("escape")
        await sees(pilot, "Latest runs")
    assert [
        (run.stored_verdict().metrics.steps, run.meta.config.params["lr"]) for run in store.scan()[0]
    ] == [(12, 0)] * 2
    assert all(run.stored_verdict().metrics.warm_start for run in store.scan()[0])


async def test_stop_asks_first_and_keeps_the_steps():
    folder = endless()
    async with GpuTui(folder).run_test() as pilot:
        await sees(pilot, "median")
        await pilot.press("s", "escape")
        assert not folder.stop_requested()
        await pilot.press("s", "y")
        await sees(pilot, "Stopped after")
    assert folder.stored_verdict().metrics.steps > 3


@pytest.mark.parametrize("keys", [["d"], ["q", "d"], ["escape", "ctrl+q", "d"]])
async def test_detaching_leaves_the_run_going(keys):
    folder = endless()
    app = GpuTui(folder)
    async with app.run_test() as pilot:
        await sees(pilot, "detach")
        await pilot.press(*keys)
        assert app.return_code == 0
    assert folder.is_live()
    assert not folder.stop_requested()


async def test_the_verdict_does_not_wait_for_the_next_redraw(monkeypatch):
    for name in ("_FASTEST_S", "_SLOWEST_S"):
        monkeypatch.setattr(f"gputui.tui.screens.live.{name}", 10**6)
    folder = recording()
    heartbeat = folder.claim(0)
    async with GpuTui(folder).run_test() as pilot:
        assert "Verdict" not in await sees(pilot, "detach")
        os.close(heartbeat)
        await sees(pilot, "Verdict")


async def test_the_charts_of_a_gpu_run_and_their_keys():
    folder = recording(edit=rewriting("loss", lambda step, value: 7.77 if step == 48 else value))
    folder.output_path().write_text("[rank0] [/b] hello\n")
    step_ms = Run(folder).lead.series["step_ms"].last
    async with GpuTui(folder).run_test(size=(160, 45)) as pilot:
        await sees(pilot, "Verdict")
        await pilot.press("v")
        screen = await sees(pilot, f"Step time  {step_ms:.1f} ms")
        for words in (
            "random weights",
            "pass below 8 GB",
            "sdpo_jsd",
            "backward",
            "whole device",
            "tensor",
            "MHz",
        ):
            assert words in screen
        await pilot.press("left", "left", "left")
        assert "step 48" in await sees(pilot, "Loss  7.77")
        await pilot.press("1", "l", "m", "h")
        screen = await sees(pilot, "log  smoothed")
        assert "VRAM" not in screen
        assert "sdpo_jsd" not in screen
        await pilot.press("escape", "escape", "o")
        assert "VRAM" in await sees(pilot, "[rank0] [/b] hello")
        await pilot.press("n")
        await sees(pilot, "grad_norm")
        await pilot.press("question_mark")
        await sees(pilot, "Smooth the curves")


async def test_the_palette_runs_a_screens_actions_and_export_writes_a_file(tmp_path):
    folder = recording()
    async with GpuTui(folder).run_test() as pilot:
        await sees(pilot, "Verdict")
        await pilot.press("ctrl+p", *"export")
        await sees(pilot, "Export the run")
        await pilot.app.workers.wait_for_complete()
        await until(pilot, lambda: "Show all keys" not in shown(pilot.app))
        await pilot.press("enter")
        await sees(pilot, "markdown")
        await pilot.press("c")
        await pilot.pause()
    assert len((tmp_path / f"gputui-{folder.meta.id}.csv").read_text().splitlines()) == 51


async def test_page_2_gives_way_when_the_probes_steps_replace_printed_ones():
    source = """
import gputui
from pacing import wait_for_file
for step in range(1, 4):
    print(f"step {step} loss: 0.5 " + " ".join(f"metric{n}: {n + step}" for n in range(7)))
wait_for_file("go on")
gputui.step(0.25)
wait_for_file("enough")
"""
    Path("train.py").write_text(source)
    shutil.copy(SCRIPTS / "pacing.py", ".")
    async with GpuTui(launch.start(command(sys.executable, "train.py"))).run_test() as pilot:
        await sees(pilot, "step 3")
        await pilot.press("n", "n", "3")
        await sees(pilot, "metric6")
        Path("go on").touch()
        await sees(pilot, "Loss  0.250")


async def test_a_broken_preset_is_explained_and_a_stored_run_opens(home):
    recording()
    (home / "presets").mkdir()
    (home / "presets" / "zz[b].yaml").write_text("workload: gtp")
    async with GpuTui().run_test(size=(160, 45)) as pilot:
        await sees(pilot, "zz[b]")
        await pilot.press("end", "enter")
        await sees(pilot, "'gpt'?")
        await pilot.press("r", "enter")
        await sees(pilot, "Verdict")
    assert len(store.scan()[0]) == 1


async def test_every_screen_survives_any_size_theme_and_no_color(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    folder = recording(edit=rewriting("loss", lambda step, value: {9: "nan", 10: 1e308}.get(step, value)))
    async with GpuTui(folder).run_test() as pilot:
        for key, words in (("t", "became NaN"), ("v", "·lm_ce"), ("o", "Output"), ("escape", "Presets")):
            await pilot.press(key)
            for size in ((1, 1), (9, 3), (200, 60), (80, 24)):
                await pilot.resize_terminal(*size)
                await pilot.pause()
            await sees(pilot, words)
