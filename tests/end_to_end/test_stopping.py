"""Signals and `stop`: a command gets to save as it would bare, and nothing is left afterwards."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gputui.runs import store
from gputui.runs.run import Run
from gputui.tui.app import GpuTui
from support.commands import GPUTUI, SCRIPTS, gputui, script, strict_json, torchrun, verdict_of
from support.processes import is_gone, recorder_of, wait_for, wait_for_steps
from support.savers import checkpoint, let_it_finish, ready
from support.screens import sees, until

SAVER = shlex.join([sys.executable, str(SCRIPTS / "saver.py")])


@pytest.fixture
def start():
    """Starts gputui with --json, and makes sure that the saver can end."""
    started = []

    def start(command, *arguments):
        words = [*GPUTUI, command, "--json", *arguments]
        started.append(subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
        return started[-1]

    yield start
    let_it_finish()
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


def verdict_from(viewer):
    verdict = strict_json(viewer.stdout.read())
    viewer.wait()
    return verdict


def family():
    return recorder_of(store.find("last")).children(recursive=True)


@pytest.mark.parametrize(
    ("number", "style", "heard"),
    [(signal.SIGTERM, "sigterm", "SIGTERM"), (signal.SIGINT, "interrupt", "KeyboardInterrupt")],
)
def test_a_signal_reaches_the_command_once_and_spares_its_workers(start, number, style, heard):
    viewer = start("run", "--set", "checks.max_stall_s=30", *script("saver", style, "cpu"))
    ready()
    everything = family()
    viewer.send_signal(number)
    wait_for(checkpoint)
    assert wait_for(lambda: Run(store.find("last")).stopping).grace_s is None
    let_it_finish()
    verdict = verdict_from(viewer)
    assert checkpoint() == [f"begun {heard}", f"complete {heard}"]
    assert (viewer.returncode, verdict["status"], verdict["notices"]) == (130, "stopped", [])
    assert "killed" not in verdict["headline"]
    assert all(map(is_gone, everything))


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2"])
def test_a_user_signal_is_passed_on_and_stops_nothing(start, name):
    let_it_finish()
    viewer = start("run", *script("saver", name.lower()))
    ready()
    viewer.send_signal(getattr(signal, name))
    assert (verdict_from(viewer)["status"], checkpoint()[-1]) == ("passed", f"complete {name}")


def test_a_code_that_the_script_chooses_after_a_signal_is_passed_on(start):
    let_it_finish()
    viewer = start("run", *script("saver", "sigterm", "", 99))
    ready()
    viewer.terminate()
    assert (verdict_from(viewer)["status"], viewer.returncode) == ("stopped", 99)


def test_a_signal_that_a_scheduler_sends_to_everything_is_not_sent_again(start):
    viewer = start("run", *script("saver", "sigterm"))
    for pid in (ready().pid, recorder_of(store.find("last")).pid, viewer.pid):
        os.kill(pid, signal.SIGTERM)
    wait_for(lambda: Run(store.find("last")).stopping)
    let_it_finish()
    assert (verdict_from(viewer)["status"], checkpoint()[-1]) == ("stopped", "complete SIGTERM")


@pytest.mark.parametrize(
    ("number", "style"), [(signal.SIGINT, "interrupt"), (signal.SIGTERM, "sigterm")], ids=["ctrl_c", "term"]
)
def test_behind_a_shell_script_the_program_still_saves(start, number, style):
    viewer = start("run", "--", "bash", "-c", f"{SAVER} {style}; true")
    ready()
    viewer.send_signal(number)
    wait_for(checkpoint)
    let_it_finish()
    assert verdict_from(viewer)["status"] == "stopped"
    assert len(checkpoint()[-1].split()) == 2
    assert checkpoint()[-1].startswith("complete")


@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGKILL], ids=["ctrl_c_again", "viewer_dies"])
def test_a_second_ctrl_c_kills_and_so_does_the_viewers_death(start, second):
    viewer = start("run", *script("saver", "interrupt"))
    saver = ready()
    viewer.send_signal(signal.SIGINT)
    wait_for(checkpoint)
    viewer.send_signal(second)
    verdict = wait_for(store.find("last").stored_verdict)
    assert (verdict.status, is_gone(saver), len(checkpoint())) == ("stopped", True, 1)
    assert "was killed at once" in verdict.headline


@pytest.mark.parametrize(("style", "heard"), [("sigterm", "SIGTERM"), ("interrupt", "KeyboardInterrupt")])
@pytest.mark.parametrize("device", ["", "cpu"], ids=["printing", "torch"])
def test_stop_lets_both_kinds_save_and_the_shell_does_not_go_on(start, style, heard, device):
    gputui("run", "--detach", "--", "bash", "-c", f"{SAVER} {style} {device} | tee log; touch next")
    ready()
    everything = family()
    stopper = start("stop", "last")
    wait_for(checkpoint)
    let_it_finish()
    verdict = verdict_from(stopper)
    assert checkpoint() == [f"begun {heard}", f"complete {heard}"]
    assert (verdict["status"], "killed" in verdict["headline"]) == ("stopped", False)
    assert all(map(is_gone, everything))
    assert not Path("next").exists()


def test_stop_interrupts_a_script_that_a_shell_has_made_ignore_sigint(start):
    gputui("run", "--detach", "--", "bash", "-c", f"{SAVER} interrupt cpu & wait")
    ready()
    stopper = start("stop", "last")
    wait_for(checkpoint)
    let_it_finish()
    assert "killed" not in verdict_from(stopper)["headline"]
    assert checkpoint() == ["begun KeyboardInterrupt", "complete KeyboardInterrupt"]


JOBLIB = """
import joblib, os, time
def train():
    import gputui
    while True:
        gputui.step(1.0); open("ready", "w").write(str(os.getpid())); time.sleep(0.2)
try:
    joblib.Parallel(2)(joblib.delayed(train)() for _ in range(9))
except KeyboardInterrupt:
    print("complete", file=open("checkpoint", "a"))
"""


def test_stop_reaches_the_script_that_trains_through_joblib():
    gputui("run", "--detach", "--", sys.executable, "-c", JOBLIB)
    ready()
    assert "killed" not in verdict_of("stop", "last")["headline"]
    assert checkpoint() == ["complete"]


@pytest.mark.parametrize(("style", "heard"), [("sigterm", "SIGTERM"), ("interrupt", "KeyboardInterrupt")])
def test_stop_lets_every_rank_of_torchrun_save(start, style, heard):
    device = "cpu" if style == "sigterm" else ""
    launcher = ["run", "--detach", *torchrun(2), "--max-restarts=1", SCRIPTS / "saver.py", style]
    gputui(*launcher, device)
    for rank in "01":
        ready(rank)
    everything = family()
    stopper = start("stop", "last")
    wait_for(lambda: checkpoint("0") and checkpoint("1"))
    let_it_finish()
    assert verdict_from(stopper)["status"] == "stopped"
    assert checkpoint("0")[-1] == checkpoint("1")[-1] == f"complete {heard}"
    assert all(map(is_gone, everything))


FORKING = """
import gputui, multiprocessing, os, pacing, signal, sys, time
def train():
    while True:
        gputui.step(1.0); open("ready", "w").write(str(os.getpid())); time.sleep(0.2)
def save(*_):
    print("begun", file=open("checkpoint", "a")); pacing.wait_for_file("finish")
    print("complete", child.is_alive(), file=open("checkpoint", "a")); sys.exit()
child = multiprocessing.Process(target=train, daemon=True); child.start()
if sys.argv[1] == "first_rank":
    signal.signal(signal.SIGTERM, save); gputui.step(1.0)
open("parent", "w")
try:
    time.sleep(600)
except KeyboardInterrupt:
    child.join(); save()
"""


@pytest.mark.parametrize(("role", "child_lives"), [("only_saves", False), ("first_rank", True)])
def test_stop_reaches_the_parent_that_saves_for_its_children(start, importable, role, child_lives):
    gputui("run", "--detach", "--", sys.executable, "-c", FORKING, role)
    ready()
    wait_for(Path("parent").exists)
    stopper = start("stop", "last")
    wait_for(checkpoint)
    let_it_finish()
    assert "killed" not in verdict_from(stopper)["headline"]
    assert checkpoint() == ["begun", f"complete {child_lives}"]


def test_a_driver_is_asked_after_its_program_and_starts_no_other(start):
    driver = f"import os, subprocess\ntry:\n    subprocess.run({shlex.split(SAVER)} + ['interrupt', 'cpu'])\n"
    driver += "    open('next', 'w')\nexcept KeyboardInterrupt:\n    open('asked', 'w')"
    gputui("run", "--detach", "--", sys.executable, "-c", driver)
    ready()
    stopper = start("stop", "last")
    wait_for(checkpoint)
    let_it_finish()
    verdict_from(stopper)
    assert (len(checkpoint()), Path("asked").exists(), Path("next").exists()) == (2, True, False)


def test_stop_says_that_it_waits_and_the_verdict_that_it_had_to_kill():
    gputui("run", "--detach", *script("saver", "stubborn"))
    saver = ready()
    done = gputui("stop", "last", "--grace", 3)
    assert "--grace 0` kills it" in done.stderr
    assert "had not left after 3 s, and was killed" in done.stdout
    assert is_gone(saver)


def test_a_grace_of_0_gives_no_chance_to_save():
    gputui("run", "--detach", *script("saver", "sigterm"))
    ready()
    assert "was killed at once" in verdict_of("stop", "last", "--grace", 0)["headline"]
    assert checkpoint() == []


def test_a_trial_that_fit_cuts_short_saves_over_nothing():
    let_it_finish()
    result = verdict_of("fit", "--vary", "size", "--max", 1, "--", "sh", "-c", f"{SAVER} sigterm # {{size}}")
    assert (result["recommended"], checkpoint()) == (1, [])


async def test_s_shows_that_it_waits_and_offers_to_kill():
    gputui("run", "--detach", *script("saver", "sigterm"))
    saver = ready()
    async with GpuTui(store.find("last")).run_test(size=(80, 24)) as pilot:
        await pilot.press("s")
        await sees(pilot, "give it 120 s to save")
        await pilot.press("y")
        assert "k kill at once" in await sees(pilot, "left to save and leave")
        await until(pilot, checkpoint)
        await pilot.press("k", "k")
        await sees(pilot, "killed at once")
    assert is_gone(saver)


@pytest.mark.parametrize("ending", ["", "exit 3"])
def test_a_child_that_was_detached_outlives_the_command(ending):
    upload = "setsid sh -c 'echo $$ > pid; while [ ! -e finish ]; do sleep 0.05; done; touch uploaded' &"
    shell = f"{upload} while [ ! -s pid ]; do sleep 0.05; done; echo 'step 1 loss: 0.5'; {ending}"
    verdict = verdict_of("run", "--", "sh", "-c", shell)
    let_it_finish()
    assert f"they go on: sh ({Path('pid').read_text().strip()})" in verdict["notices"][0]
    wait_for(Path("uploaded").exists)


def test_after_a_failure_a_child_that_was_not_detached_is_ended():
    verdict_of("run", "--", "sh", "-c", "sleep 600 & echo $! > pid; exit 3", code=3)
    assert not psutil.pid_exists(int(Path("pid").read_text()))


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", ">/dev/full 2>&1", "2>&1 | true"])
def test_a_viewer_that_cannot_write_stops_nothing(redirection):
    job = "for i in 1 2 3 4 5; do echo step $i loss: 0.$i; sleep 0.2; done"
    line = shlex.join([*GPUTUI, "run", "--", "sh", "-c", job])
    assert (
        subprocess.run(["bash", "-o", "pipefail", "-c", f"{line} {redirection}"], check=False).returncode == 0
    )
    verdict = verdict_of("show", "last")
    assert (verdict["status"], verdict["metrics"]["steps"]) == ("passed", 5)


def test_a_job_that_is_suspended_with_its_recorder_has_not_stalled(start):
    viewer = start("run", "--set", "checks.max_stall_s=6", *script("saver", "sigusr1"))
    saver = ready()
    recorder = recorder_of(wait_for_steps().folder)
    recorder.suspend()
    saver.suspend()
    time.sleep(7)
    recorder.resume()
    time.sleep(0.5)
    saver.resume()
    wait_for_steps(wait_for_steps().lead.steps + 20)
    let_it_finish()
    saver.send_signal(signal.SIGUSR1)
    verdict = verdict_from(viewer)
    assert (verdict["status"], verdict["stalls"]) == ("passed", [])


def test_ctrl_z_suspends_the_command_too(terminal):
    terminal.start("run", "--headless", *script("saver", "sigterm"), job_control=True)
    saver = ready()
    terminal.press("\x1a")
    terminal.expect("exit code 148")
    wait_for(lambda: saver.status() == psutil.STATUS_STOPPED)
    recorder_of(store.find("last")).parent().resume()
    wait_for_steps(wait_for_steps().lead.steps + 20)
    let_it_finish()
