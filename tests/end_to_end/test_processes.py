"""Who outlives whom."""

import shutil
import signal
import subprocess

import pytest

from support.commands import GPUTUI, gputui, strict_json, tiny, verdict_of
from support.processes import is_gone, recorder_of, wait_for, wait_for_steps
from support.recordings import recording

FOREVER = tiny(10**8)
STUBBORN = """
import subprocess
ignoring = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
subprocess.run(["sh", "-c", '"$0" -S -c "$1" &', sys.executable, ignoring], start_new_session=True)
print("spawned")
"""


@pytest.fixture
def viewer():
    process = subprocess.Popen(
        [*GPUTUI, "--json", *FOREVER], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    yield process
    process.kill()
    process.communicate()


def test_a_detached_run_goes_on_until_it_is_stopped_and_then_nothing_is_left(plant):
    plant(STUBBORN)
    run_id = gputui(*FOREVER, "--detach").stdout.strip()
    run = wait_for_steps(50)
    family = recorder_of(run.folder).children(recursive=True)
    assert len(family) == 2
    (listed,) = verdict_of("runs")
    assert (listed["id"], listed["status"]) == (run_id, "running")
    assert listed["metrics"]["steps"] >= 50
    assert "still going" in gputui("rm", run_id).stderr

    assert verdict_of("stop", run_id[:4], code=0)["status"] == "stopped"
    assert all(map(is_gone, family))
    assert gputui("rm", "last").returncode == 0
    assert not run.folder.path.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupting_a_headless_run_stops_it_and_gives_its_verdict(viewer, number):
    wait_for_steps()
    viewer.send_signal(number)
    verdict = strict_json(viewer.communicate(timeout=60)[0])
    assert (viewer.returncode, verdict["status"], verdict["cause"]) == (130, "stopped", None)
    assert verdict["metrics"]["steps"] >= 5


def test_a_headless_run_ends_with_its_viewer_even_on_sigkill(viewer):
    run = wait_for_steps()
    family = recorder_of(run.folder).children(recursive=True)
    viewer.kill()
    assert wait_for(run.folder.stored_verdict).status == "stopped"
    assert all(map(is_gone, family))


def test_when_the_recorder_is_killed_the_worker_exits_and_the_run_is_interrupted(viewer):
    recorder = recorder_of(wait_for_steps().folder)
    (worker,) = recorder.children()
    recorder.kill()
    verdict = strict_json(viewer.communicate(timeout=60)[0])
    assert (viewer.returncode, verdict["status"]) == (3, "interrupted")
    wait_for(lambda: is_gone(worker))


def test_training_survives_its_terminal_and_show_picks_it_up(terminal):
    terminal.start(*FOREVER)
    terminal.expect("● running")
    terminal.hang_up()
    wait_for_steps(wait_for_steps().lead.steps + 300)

    terminal.start("show", "last", size=(80, 24))
    terminal.expect("● running", "Step time")
    terminal.press("q")
    terminal.expect("is still going")
    terminal.press("s")
    assert "STOPPED" in terminal.expect("exit code 0")


def test_the_main_job_in_a_real_terminal(terminal):
    terminal.start("--device", "cpu", size=(80, 24))
    terminal.expect("qwen-smoke")
    terminal.press("enter")
    terminal.expect("Step time")
    terminal.expect("Verdict", timeout=600)
    terminal.expect("✓ PASS")
    terminal.press("q")
    assert "no GPU tested" in " ".join(terminal.expect("exit code 0").split())


def test_a_preset_whose_folder_is_deleted_ends(viewer):
    folder = wait_for_steps().folder
    recorder = recorder_of(folder)
    shutil.rmtree(folder.path)
    wait_for(lambda: is_gone(recorder))


def test_keys_that_arrive_twice_close_a_dialog_once(terminal):
    terminal.start()
    terminal.expect("qwen-smoke")
    terminal.press("e")
    terminal.expect("enter keep")
    terminal.press("enter", "enter")
    wait_for(lambda: "enter keep" not in terminal.screen())
    terminal.press("?")
    terminal.expect("Show all keys")


def test_page_up_in_one_burst_with_the_palettes_key_does_no_harm(terminal):
    terminal.start()
    terminal.expect("Passes when")
    terminal.press("ctrl+p", "pageup", "pageup")
    terminal.expect("Start the preset")
    terminal.press("theme")
    terminal.expect("theme")
    assert "exit code" not in terminal.screen()


def test_a_burst_of_keys_after_the_slash_goes_to_the_filter(terminal):
    recording()
    terminal.start()
    terminal.expect("✓ PASS")
    terminal.press("r")
    terminal.expect("1 run")
    terminal.press("/dr/s")
    terminal.expect("dr/s", "0 of 1 run")
