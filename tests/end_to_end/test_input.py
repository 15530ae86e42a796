"""What a command reads, and running it again."""

import os
import sys
from pathlib import Path

import pytest

from gputui.runs import store
from gputui.tui.app import GpuTui
from support.commands import gputui, verdict_of
from support.processes import wait_for
from support.screens import sees, until

pytestmark = pytest.mark.forks("gputui")

ASKS = "print('step 1 loss: 0.5'); print('got', repr(input('Overwrite? [y/n] '))); "
ASKS += "import sys; open('rest', 'w').write(sys.stdin.read())"
REPORTS = 'echo "step 1 loss: 0.5"; echo "$CUDA_VISIBLE_DEVICES,${PYTHONHASHSEED-unset},$OTHER" >> seen'


def test_a_headless_command_reads_a_pipe_and_can_be_debugged():
    done = gputui(
        "run", "--", sys.executable, "-c", "x = 6; breakpoint()\n" + ASKS, input="p x * 7\nc\ny\nmore"
    )
    assert ("42" in done.stdout, "got 'y'" in done.stdout, Path("rest").read_text()) == (True, True, "more")


def test_a_headless_command_reads_the_terminal(terminal):
    terminal.start("run", "--headless", "--", sys.executable, "-c", ASKS, size=(100, 60))
    terminal.expect("Overwrite? [y/n]")
    terminal.press("y", "enter", "\x04")
    terminal.expect("got 'y'", "exit code 0")


def test_a_detached_command_reads_nothing():
    gputui("run", "--detach", "--", sys.executable, "-c", ASKS, input="y\n")
    assert "EOFError" in wait_for(store.find("last").stored_verdict).headline


def test_in_the_app_a_line_can_be_typed_to_it(terminal):
    terminal.start("run", "--", sys.executable, "-c", ASKS)
    terminal.expect("It asks  Overwrite? [y/n]", "i answer")
    terminal.press("i", "quit, is it?")
    terminal.expect("quit, is it?")
    terminal.press("enter")
    terminal.expect("Overwrite? [y/n] quit, is it?", "got 'quit, is it?'")
    terminal.press("more", "enter")
    terminal.expect("│ more")
    terminal.press("\x04")
    terminal.expect("✓ PASS")
    assert Path("rest").read_text() == "more\n"
    assert not store.find("last").input_path.exists()


@pytest.mark.parametrize(
    ("keys", "count"),
    [(["l", "r"], 1), (["r", "r"], 1), (["r", "space", "space", "c", "r"], 10)],
    ids=["verdict", "runs", "compare"],
)
async def test_running_again_asks_first_and_restores_the_stored_variables(monkeypatch, tmp_path, keys, count):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    then = os.environ | {"CUDA_VISIBLE_DEVICES": "3", "OTHER": "then"}
    for _ in range(2):
        assert gputui("run", "--", "sh", "-c", REPORTS, env=then).returncode == 0
    for name, value in {"CUDA_VISIBLE_DEVICES": "0", "PYTHONHASHSEED": "1", "OTHER": "now"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir("/")
    async with GpuTui().run_test(size=(120, 40)) as pilot:
        await sees(pilot, "PASS")
        for key in keys:
            await pilot.press(key)
            await pilot.pause()
        question = await sees(pilot, "come from this shell")
        assert all(words in question for words in ("sh -c", str(tmp_path)[:40], "CUDA_VISIBLE_DEVICES=3"))
        assert len(store.scan()[0]) == 2
        await pilot.press("y")
        await until(pilot, lambda: len((tmp_path / "seen").read_text().split()) == 2 + count)
    assert (tmp_path / "seen").read_text().split()[2:] == ["3,unset,now"] * count
    assert "OTHER" not in store.find("last").meta_path.read_text().replace("$OTHER", "")
    assert verdict_of("show", "last")["config"]["command"][0] == "sh"
