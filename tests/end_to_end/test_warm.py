"""The warm worker: runs that are forks of it, and its own life."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from gputui.config import presets
from gputui.config.resolve import resolve
from gputui.recorder import launch
from gputui.recorder.warm import WARM_WORKER
from gputui.runs import store
from gputui.runs.run import Run
from support.commands import SMALL, series_of, sets, statuses, tiny, verdict_of
from support.processes import is_gone, recorder_of, wait_for, wait_for_steps

pytestmark = pytest.mark.usefixtures("warm_worker")

OWN = """
import os, sys, numpy, torch
from gputui.workload import Training
def build(params, device):
    print("drew", numpy.random.rand(), "in", os.getcwd(), "transformers" in sys.modules, "{word}")
    model = torch.nn.Linear(2, 1)
    loss = lambda model, x: model(x).square().mean()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return Training(model=model, batch=lambda: torch.ones(4, 2), loss=loss, optimizer=optimizer)
"""


def start(steps=120, **placement):
    changes = {key: str(value) for key, value in SMALL.items()} | {"checks.max_loss_ratio": "0.8"}
    config = resolve(presets.load("tiny-gpt"), changes | {"steps": str(steps)}, "cpu")
    return launch.start(config, launch.LaunchOptions(**placement))


def ended(folder):
    wait_for(lambda: not folder.is_live())
    return folder.stored_verdict()


def warm_processes(parent):
    """The two that serve. Keepers and workers are forks of them, in sessions of their own."""
    first = [one for one in parent.children() if not is_gone(one) and "worker.warm" in str(one.cmdline())]
    family = [*first, *(child for one in first for child in one.children())]
    return [one for one in family if os.getsid(one.pid) == first[0].pid]


def both_of(parent):
    return wait_for(lambda: len(found := warm_processes(parent)) == 2 and found)


def test_a_fork_trains_exactly_as_a_cold_worker_does_and_its_ram_is_not_held_against_that():
    WARM_WORKER.start()
    warm = ended(start())
    cold = verdict_of(*tiny(), "--baseline", warm.id, *sets(checks__max_slowdown_pct="off"), code=0)
    assert (warm.status, warm.metrics.warm_start, cold["metrics"]["warm_start"]) == ("passed", True, False)
    assert series_of({"path": warm.path})["loss"] == series_of(cold)["loss"]
    assert statuses(cold)["memory_growth"] == "skip"


def test_an_own_workload_is_read_anew_in_its_own_folder_with_its_own_random_numbers(tmp_path):
    Path("mine.yaml").write_text("workload: mine.py:build\nsteps: 20")
    (tmp_path / "elsewhere").mkdir()
    WARM_WORKER.start()
    printed = []
    for word in ("first", "the second"):
        Path("mine.py").write_text(OWN.format(word=word))
        config = resolve(presets.load("mine.yaml"), {}, "cpu")
        folder = launch.start(config, launch.LaunchOptions(cwd=str(tmp_path / "elsewhere")))
        assert ended(folder).metrics.warm_start
        printed.append(folder.output_path().read_text())
        assert f"in {tmp_path}/elsewhere False {word}" in printed[-1]
    assert printed[0].split()[1] != printed[1].split()[1]


def test_a_model_from_transformers_is_served_too(tmp_path):
    config = {"model_type": "gpt2", "n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": 256}
    (tmp_path / "config.json").write_text(str(config).replace("'", '"'))
    changes = {"model": str(tmp_path), "weights": "random", "seq_len": "16"}
    WARM_WORKER.start()
    verdict = ended(launch.start(resolve(presets.load("gpt2-inference"), changes, "cpu")))
    assert (verdict.status, verdict.metrics.warm_start) == ("passed", True)
    # Both are ready by now, and wait in the kernel.
    for process in both_of(psutil.Process()):
        wait_for(lambda: process.status() == psutil.STATUS_SLEEPING)  # noqa: B023


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("raise KeyError('mine')", "KeyError: 'mine'"),
        ("wait_until_recorded(8); os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL ended it at step 9"),
        ("sys.exit(7)", "exited with code 7"),
        ("os.kill(os.getppid(), signal.SIGKILL); time.sleep(600)", "SIGKILL ended it"),
    ],
)
def test_the_death_of_a_fork_or_of_its_keeper_is_a_crash(plant, code, words):
    plant(f"open('pid', 'w').write(str(os.getpid())); {code}", step=9)
    WARM_WORKER.start()
    verdict = ended(start())
    assert (verdict.status, verdict.metrics.warm_start) == ("crashed", True)
    assert words in verdict.headline
    pid = int(Path("pid").read_text())
    assert not psutil.pid_exists(pid) or is_gone(psutil.Process(pid))


def test_a_stop_ends_what_a_fork_has_left_behind_and_a_dead_recorder_ends_the_fork(plant):
    plant("os.system('setsid sleep 600 & echo $! > pid'); open('worker', 'w').write(str(os.getpid()))")
    WARM_WORKER.start()
    folder = start(10**8)
    wait_for_steps()
    orphan = psutil.Process(int(Path("pid").read_text()))
    folder.request_stop()
    assert (ended(folder).status, is_gone(orphan)) == ("stopped", True)

    folder = start(10**8)
    wait_for_steps()
    orphan, worker = (psutil.Process(int(Path(name).read_text())) for name in ("pid", "worker"))
    recorder_of(folder).kill()
    wait_for(lambda: is_gone(worker))
    orphan.kill()


def test_a_run_that_waits_for_the_imports_can_be_stopped_and_starts_cold_if_they_never_end(importable):
    importable("sitecustomize", "import sys, time\nif 'worker.warm' in str(sys.orig_argv): time.sleep(600)")
    WARM_WORKER.start()
    stopped, waiting = start(), start()
    wait_for(lambda: Run(stopped).lead.stage and Run(waiting).lead.stage)
    stopped.request_stop()
    assert ended(stopped).status == "stopped"
    WARM_WORKER.stop()
    assert (ended(waiting).status, ended(waiting).metrics.warm_start) == ("passed", False)


def test_an_order_that_was_given_up_leaves_nothing_in_a_later_runs_output(importable):
    wait = "if 'worker.warm' in str(sys.orig_argv): wait_for_file('go on')"
    importable("sitecustomize", f"import sys\nfrom pacing import wait_for_file\n{wait}")
    WARM_WORKER.start()
    stopped = start()
    stopped.request_stop()
    assert ended(stopped).status == "stopped"
    Path("go on").touch()
    for later in (start(10), start(10)):
        assert (ended(later).metrics.warm_start, later.output_path().read_text()) == (True, "")


def test_a_run_starts_cold_with_other_variables_and_after_imported_code_has_changed(importable):
    importable("sitecustomize", "print('version 1')")
    WARM_WORKER.start()
    first = start(10)
    assert ended(first).metrics.warm_start
    assert "version 1" in first.output_path().read_text()
    assert not ended(start(10, variables={"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "5"})).metrics.warm_start

    importable("sitecustomize", "print('version two')")
    assert not ended(start(10)).metrics.warm_start
    WARM_WORKER.start()
    last = start(10)
    assert ended(last).metrics.warm_start
    assert "version two" in last.output_path().read_text()


def test_imports_that_leave_a_thread_are_not_forked(importable):
    start_a_thread = "threading.Thread(target=time.sleep, args=(600,), daemon=True).start()"
    importable("sitecustomize", f"import threading, time; {start_a_thread}")
    WARM_WORKER.start()
    verdict = ended(start())
    assert (verdict.status, verdict.metrics.warm_start) == ("passed", False)


def test_every_trial_of_a_sweep_is_a_fork():
    verdict_of("sweep", *tiny(20), "--vary", "seed=1,2", "--repeat", "2")
    assert [folder.stored_verdict().metrics.warm_start for folder in store.scan()[0]] == [True] * 4


@pytest.mark.parametrize("ending", ["detach", "kill", "hang up"])
def test_it_ends_with_the_app_however_that_ends_and_the_run_goes_on(terminal, home, ending):
    (home / "presets").mkdir(parents=True)
    (home / "presets/tiny-gpt.yaml").write_text(f"workload: gpt\nsteps: 1e8\nparams: {SMALL}")
    terminal.start("--device", "cpu")
    terminal.expect("steps 100000000")
    (app,) = psutil.Process(terminal.shell_pid).children()
    warm = both_of(app)
    terminal.press("enter")
    run = wait_for_steps()
    terminal.expect("median")
    if ending == "detach":
        terminal.press("d")
    elif ending == "kill":
        app.send_signal(signal.SIGKILL)
    else:
        terminal.hang_up()
    wait_for(lambda: all(map(is_gone, [app, *warm])))
    run.refresh()
    assert wait_for_steps(run.lead.steps + 50).lead.facts.warm_start
    run.folder.request_stop()
    assert ended(run.folder).status == "stopped"
