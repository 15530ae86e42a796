"""The home screen's jobs and typed commands."""

import getpass
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from gputui.runs import store
from gputui.tui.app import GpuTui
from support.commands import SCRIPTED_NVML, SCRIPTS
from support.processes import wait_for
from support.screens import sees, shown, until

pytestmark = pytest.mark.forks("gputui")

PYTHON = shlex.quote(sys.executable)
FOREIGN = 2**22 + 1


@pytest.fixture
def outsider(monkeypatch):
    """A job that scripted NVML lists on card 1, beside an id on card 0 that means nothing here."""
    command = [sys.executable, "outsider.py", "print", "--token", "hunter2"]
    Path("outsider.py").symlink_to(SCRIPTS / "outsider.py")
    with open("out.txt", "w") as output, subprocess.Popen(command, stdout=output) as job:
        wait_for(Path("pid").exists)
        script = {"cards": 2, "pids": [[FOREIGN], [job.pid]], "pid_bytes": 3 * 10**9}
        monkeypatch.setenv("SCRIPTED_NVML", json.dumps(script))
        monkeypatch.setenv("PYTHONPATH", str(SCRIPTED_NVML), prepend=os.pathsep)
        yield job
        job.kill()


def test_a_listed_job_is_watched_with_enter_and_outlives_the_watching(terminal, outsider):
    terminal.start(size=(80, 24))
    screen = terminal.expect("Jobs on the GPUs: 2", "not visible here", "Latest runs", "tiny-gpt", "j jobs")
    command = r"python\S* outsider.py print --token \*\*\*"
    row = rf"1 +{outsider.pid} +{getpass.getuser()} +3.00 GB +\d+[sm] +{command}"
    assert re.search(row, screen), screen
    terminal.press("j", "enter")
    terminal.expect(f"Process {FOREIGN} cannot be seen")
    assert not store.scan()[0]

    terminal.press("\x1b[B", "enter")
    terminal.expect(f"process {outsider.pid}", "step 30", "Loss", "CPU", "VRAM", "GPU 1")
    terminal.press("escape")
    terminal.expect("● outsider.py", "enter watch")
    terminal.press("enter")
    terminal.expect("step 30")
    terminal.press("s")
    terminal.expect("the process goes on")
    terminal.press("y")
    terminal.expect("Stopped watching after 30 steps")
    assert (len(store.scan()[0]), outsider.poll(), Path("signalled").exists()) == (1, None, False)


async def test_a_typed_command_starts_and_is_offered_again_in_its_own_folder(tmp_path, monkeypatch):
    Path("train.py").write_text("import os\nfor n in (1, 2, 3): print('step', n, 'loss', os.environ['L'])")
    line = f"L=0.25 {PYTHON} train.py"
    async with GpuTui(device="cpu").run_test(size=(80, 24)) as pilot:
        assert "jobs" not in await sees(pilot, "c command")
        await pilot.press("c", *"train.py", "enter")
        await sees(pilot, "Try `python")
        pilot.app.screen.query_one("Input").value = line
        await pilot.press("enter")
        assert "0.250" in await sees(pilot, "Verdict")
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir(tmp_path / "elsewhere")
        await pilot.press("escape", "c", "down")
        assert "▸ L=0.25" in shown(pilot.app)
        await pilot.press("enter")
        await until(pilot, lambda: len(store.scan()[0]) == 2)
        await sees(pilot, "Verdict")
    runs = [(run.meta.name, run.meta.cwd, run.stored_verdict().metrics.steps) for run in store.scan()[0]]
    assert runs == [("train.py", str(tmp_path), 3)] * 2
