"""gputui's troubles are never the job's: a full or vanished store, a cleaned folder, a dead recorder."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from gputui.runs import store
from gputui.tui.app import GpuTui
from support.commands import GPUTUI, gputui, series_of, strict_json, verdict_of
from support.processes import is_gone, recorder_of, wait_for, wait_for_steps
from support.recordings import recording
from support.screens import sees, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc")

JOB = """
import gputui, os, time
step = 0
while not os.path.exists("enough"):
    gputui.step(step := step + 1)
    print("line", step, "." * 200)
    time.sleep(0.01)
for _ in range(LAST_LINES): print("." * 99)
print("the last line")
open("saved", "w")
"""


def job(last_lines=0):
    return ["--", sys.executable, "-c", JOB.replace("LAST_LINES", str(last_lines))]


def relay_of(folder):
    def is_the_relay(process):
        words = process.info["cmdline"] or []
        return str(folder.output_path()) in words and any("job.relay" in word for word in words)

    return wait_for(lambda: next(filter(is_the_relay, psutil.process_iter(["cmdline"])), None))


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


@pytest.fixture
def headless():
    """A headless run that has made some steps, and a function that ends it and gives its verdict."""
    with open("out", "w+") as out, open("err", "w+") as err:
        viewer = subprocess.Popen([*GPUTUI, "run", "--json", *job()], stdout=out, stderr=err)

        def finish():
            Path("enough").touch()
            assert (viewer.wait(), Path("saved").exists()) == (0, True)
            return strict_json(Path("out").read_text()), Path("err").read_text()

        yield wait_for_steps(100), finish
        viewer.kill()


def fill_the_store(run):
    """No file can grow past its present size. An overflow starts empty, and so has as much room."""
    writers = {
        recorder_of(run.folder): run.folder.events_path(0),
        relay_of(run.folder): run.folder.output_path(),
    }
    for process, path in writers.items():
        process.rlimit(resource.RLIMIT_FSIZE, (path.stat().st_size, -1))
    wait_for(lambda: len(list(run.folder.path.glob("*.rest"))) == 2)
    return list(writers)


def test_a_full_store_loses_nothing_once_there_is_room_again(headless, temporary):
    run, finish = headless
    for process in fill_the_store(run):
        process.rlimit(resource.RLIMIT_FSIZE, (-1, -1))
    assert "had no room" in verdict_of("show")["notices"][0]
    verdict, output = finish()
    steps = verdict["metrics"]["steps"]
    assert (verdict["status"], verdict["notices"], os.listdir(temporary)) == ("passed", [], [])
    assert series_of(verdict)["loss"] == list(range(1, steps + 1))
    assert output.count("line ") == run.folder.output_path().read_text().count("line ") == steps


def test_a_run_that_ends_on_a_full_store_has_its_verdict_and_can_be_mended(headless, temporary):
    run, finish = headless
    fill_the_store(run)
    verdict, output = finish()
    assert (verdict["status"], "the last line" in output) == ("passed", True)
    subprocess.run(verdict["notices"][0].partition("and run: ")[2], shell=True, check=True)
    shutil.rmtree(temporary)
    run.folder.verdict_path.unlink(missing_ok=True)
    assert (verdict_of("show")["status"], verdict_of("show")["notices"]) == ("passed", [])
    assert run.folder.output_path().read_text().count("line ") == verdict["metrics"]["steps"]


def test_output_that_no_disk_has_room_for_is_lost_and_bars_a_pass(headless):
    run, finish = headless
    relay_of(run.folder).rlimit(resource.RLIMIT_FSIZE, (0, -1))
    verdict, _ = finish()
    assert verdict["status"] == "unchecked" and "output could not be stored" in verdict["notices"][0]


def test_steps_that_no_disk_has_room_for_wait_in_memory(headless):
    run, finish = headless
    recorder_of(run.folder).rlimit(resource.RLIMIT_FSIZE, (0, -1))
    wait_for(lambda: "cannot be written" in (run.folder.problem() or ""))
    recorder_of(run.folder).rlimit(resource.RLIMIT_FSIZE, (-1, -1))
    verdict, _ = finish()
    assert (verdict["status"], verdict["notices"]) == ("passed", [])
    assert series_of(verdict)["loss"] == list(range(1, verdict["metrics"]["steps"] + 1))


def test_a_headless_job_outlives_its_store(headless, home):
    shutil.rmtree(home)
    wait_for(lambda: "was removed" in Path("err").read_text())
    verdict, output = headless[1]()
    assert (verdict["status"], "the last line" in output, home.exists()) == ("passed", True, False)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("with_the_relay", [False, True])
def test_a_dead_recorder_neither_fails_nor_blocks_the_jobs_writes(number, with_the_relay):
    gputui("run", "--detach", *job(last_lines=100_000))
    folder = wait_for_steps().folder
    recorder, relay = recorder_of(folder), relay_of(folder)
    recorder.send_signal(number)
    if with_the_relay:
        relay.kill()
    Path("enough").touch()
    wait_for(lambda: folder.output_path().read_text().endswith("the last line\n") and Path("saved").exists())
    with suppress(psutil.NoSuchProcess):
        recorder.kill()
    wait_for(lambda: is_gone(relay))


def test_a_job_cannot_erase_its_stored_output():
    truncate = "import os, contextlib\nwith contextlib.suppress(OSError): os.ftruncate(1, 0)"
    line = f'echo one; echo two > /dev/stderr; {sys.executable} -c "{truncate}"; echo three | tee /dev/stdout'
    verdict = verdict_of("run", "--", "sh", "-c", line)
    assert Path(verdict["path"], "output.log").read_text() == "one\ntwo\nthree\nthree\n"


CLEANING = """
import gputui, os, shutil, sys, time
for step in range(60):
    gputui.step(1.0)
    time.sleep(0.005)
    if step == 30: shutil.rmtree(os.environ["TMPDIR"])
exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", "passed"), ("sys.exit(4)", "crashed"), ("os.kill(os.getpid(), 9)", "crashed")],
)
def test_a_cleaned_temporary_folder_changes_no_verdict(ending, status):
    Path("job.py").write_text(CLEANING)
    line = f'rm -r "$TMPDIR"; {sys.executable} job.py pass; {sys.executable} job.py "{ending}"; true'
    verdict = verdict_of("run", "--", "sh", "-c", line)
    assert verdict["status"] == status
    assert status != "passed" or verdict["metrics"]["steps"] == 120


def test_with_stderr_in_a_file_a_terminal_gets_text(terminal):
    terminal.start("run", "--", "echo", "hello", redirection="2> err.log")
    assert "exit code 0" in terminal.expect("exit code") and "\x1b[?1049h" not in Path("err.log").read_text()


@pytest.mark.parametrize(
    ("meta", "reason"), [("", "is damaged"), ('{"format": 2}', "Upgrade gputui"), (None, "No such file")]
)
async def test_a_run_that_cannot_be_read_is_listed_with_the_reason_and_can_be_removed(meta, reason):
    good, bad = recording(), recording()
    bad.meta_path.unlink()
    if meta is not None:
        bad.meta_path.write_text(meta)
    assert reason in " ".join(gputui("runs").stdout.partition(bad.path.name)[2].split())
    listed = json.loads(gputui("runs", "--json").stdout)
    assert [(one["id"], one["status"]) for one in listed] == [
        (good.path.name, "passed"),
        (bad.path.name, "unreadable"),
    ]
    async with GpuTui().run_test(size=(140, 30)) as pilot:
        await sees(pilot, good.path.name)
        await pilot.press("r")
        await sees(pilot, reason)
        await pilot.press("end", "d", "y")
        await until(pilot, lambda: not bad.path.exists())
    assert store.names() == [good.path.name]


@pytest.mark.parametrize("is_in_the_store", [True, False])
def test_rm_removes_only_gputuis_files(tmp_path, is_in_the_store):
    path = recording("profiled").path
    path = path if is_in_the_store else Path(shutil.move(path, tmp_path / "copy"))
    mine = ["model.pt", "profiles/notes.txt", "results/output.log"]
    for name in [*mine, "profiles/torch-step5-rank0.csv"]:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).touch()
    assert "model.pt" in gputui("rm", path).stdout
    assert sorted(str(one.relative_to(path)) for one in path.rglob("*") if one.is_file()) == mine
    assert store.scan() == ([], [])
