"""--notify, with jobs that only print their losses."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from gputui.recorder import notifier
from gputui.runs import store
from support.commands import GPUTUI, gputui, strict_json
from support.processes import wait_for

KEEP = 'cat > "draft.$$"; echo "$GPUTUI_MESSAGE" >> messages; mv "draft.$$" "$GPUTUI_EVENT.$$.json"'
PRINTS = "for step in range(1, 9): print(f'step {step} loss {9 / step}', flush=True)\n"
WAITS = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\n"


def job(code=""):
    Path("job.py").write_text(PRINTS + code)
    return ["--", sys.executable, "job.py"]


def told(event):
    return [json.loads(path.read_text()) for path in Path().glob(f"{event}.*.json")]


def wait_for_notifiers(home):
    def is_notifier(process):
        words = " ".join(process.info["cmdline"] or ())
        return "gputui.recorder.notifier" in words and str(home) in words

    wait_for(lambda: not any(map(is_notifier, psutil.process_iter(["cmdline"]))))


def test_the_command_gets_the_verdict_and_the_job_knows_nothing_of_it(home):
    done = gputui("run", "--json", "--notify", KEEP, *job("import os; print(dict(os.environ))"))
    wait_for_notifiers(home)
    assert told("end") == [strict_json(done.stdout)] and "draft" not in done.stderr
    assert told("end")[0]["headline"] in Path("messages").read_text()


def test_a_failure_is_shown_and_changes_nothing_and_no_secret_is_stored(home):
    line = "echo could not reach https://hooks.invalid/T0/s3cr3tpath with s3cr3tword; exit 7"
    done = gputui("run", "--json", "--profile", "nvtx", "--notify", line, *job())
    wait_for_notifiers(home)
    assert done.returncode == 0 and strict_json(done.stdout)["config"]["notify"] == "echo ***"
    assert "exited with 7: could not reach" in " ".join(gputui("show").stderr.split())
    assert not [path for path in home.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]


def test_a_detached_run_tells_of_a_stall_and_is_not_held_up_by_the_command(home):
    line = f"{KEEP}; while [ ! -e free ]; do sleep 0.05; done"
    gputui("run", "--detach", "--set", "checks.warn_stall_s=0.5", "--notify", line, *job(WAITS))
    try:
        (stalled,) = wait_for(lambda: told("stall"))
        Path("go").touch()
        wait_for(lambda: not store.find("last").is_live())
    finally:
        Path("free").touch()
    wait_for_notifiers(home)
    assert stalled["status"] == "running" and stalled["stalls"]
    (ended,) = told("end")
    assert ended["passed"] and [words for words in ended["notices"] if "stall" not in words] == []


def test_the_death_of_the_recorder_is_told(home):
    gputui("run", "--detach", "--notify", KEEP, *job("import os; os.kill(os.getppid(), 9)"))
    wait_for_notifiers(home)
    assert [verdict["status"] for verdict in told("end")] == ["interrupted"]


def test_repeats_are_told_of_once(home):
    done = gputui("run", "--json", "--repeat", "3", "--notify", KEEP, *job())
    wait_for_notifiers(home)
    assert told("end") == [strict_json(done.stdout)] and len(store.names()) == 3


def test_a_crash_that_ends_the_repeats_is_told(home):
    gputui("run", "--repeat", "3", "--notify", KEEP, *job("raise ValueError"))
    wait_for_notifiers(home)
    assert [verdict["status"] for verdict in told("end")] == ["crashed"]


def test_several_nodes_run_it_once(home):
    shared = [*GPUTUI, "run", "--detach", "--nnodes", "2", "--run-id", "pair", "--notify", KEEP]
    command = job(WAITS)
    for node in "01":
        subprocess.run([*shared, "--node-rank", node, *command], check=True, capture_output=True)
    Path("go").touch()
    wait_for_notifiers(home)
    assert [verdict["id"] for verdict in told("end")] == ["pair"]


def test_a_sweep_is_told_of_once_with_its_best(home):
    code = "import sys; print(f'step 8 val_loss {sys.argv[1]}')"
    gputui(
        "sweep", "--repeat", "1", "--vary", "x=2,1", "--by", "val_loss", "--notify", KEEP, *job(code), "{x}"
    )
    (comparison,) = wait_for(lambda: told("sweep"))
    wait_for_notifiers(home)
    assert comparison["best"] == "x=1" and "x=1 is best" in Path("messages").read_text()
    assert told("end") == []


def test_a_misspelt_program_is_warned_of_at_the_start():
    done = gputui("run", "--detach", "--notify", "no-such-program now", *job())
    assert done.returncode == 0 and "does not find 'no-such-program'" in done.stderr
    assert gputui("run", "--notify", " ", *job()).returncode == 2


def test_a_command_that_hangs_or_dies_is_reported(monkeypatch):
    news = notifier.Notification("end", "", b"{}" * 1_000_000)
    assert f"ended by {signal.SIGKILL.name}" in notifier.deliver("kill -9 $$", news)
    monkeypatch.setattr(notifier, "TIME_LIMIT_S", 0.1)
    assert "was killed" in notifier.deliver("sleep 100000", news)
