"""Watching processes that gputui did not start."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from gputui.config.resolve import for_process
from gputui.protocol.series import GpuSeries, HostSeries, StepSeries
from gputui.recorder import launch
from gputui.recorder.attached.target import describe
from gputui.runs import store
from gputui.runs.run import Run
from support.commands import SCRIPTED_NVML, SCRIPTS, gputui, statuses, verdict_of
from support.processes import wait_for

pytestmark = pytest.mark.forks("gputui")

FIRST_STEPS, ALL_STEPS = 30, 60
JOB = f"{sys.executable} {SCRIPTS / 'outsider.py'}"


@pytest.fixture
def job():
    """Starts tests/scripts/outsider.py in a shell, and waits until it has made its first steps."""
    started = []

    def start(arguments):
        started.append(subprocess.Popen(f"{JOB} {arguments}", shell=True, start_new_session=True))
        return int(wait_for(lambda: Path("pid").exists() and Path("pid").read_text()))

    yield start
    for shell in started:
        if shell.poll() is None:
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()


def attached(pid, *options, until=lambda run: run.lead.steps >= FIRST_STEPS):
    run = Run(store.find(gputui("attach", pid, "--detach", *options).stdout.strip()))
    wait_for(lambda: (run.refresh(), until(run))[1], describe=lambda: run.notices)
    return run


def finished(run):
    Path("go on").touch()
    wait_for(lambda: (run.refresh(), not run.live)[1])
    return run.verdict()


@pytest.mark.parametrize(
    ("arguments", "source"),
    [
        ("print > out.txt", "out.txt"),
        ("print 2>&1 | cat | tee piped.log > /dev/null", "piped.log"),
        ("logging > /dev/null", "logs/train.log"),
        ("deleted > gone.log", "gone.log (deleted)"),
        ("child > out.txt", "out.txt"),
        ("tensorboard > /dev/null", "runs/a/events.out.tfevents."),
    ],
)
def test_the_loss_is_read_from_its_beginning_and_the_end_is_never_a_pass(job, arguments, source):
    run = attached(job(arguments))
    verdict = finished(run)
    assert list(run.lead.series[StepSeries.LOSS].y) == [
        round(10 / step, 3) for step in range(1, ALL_STEPS + 1)
    ]
    assert (verdict.status, verdict.exit_code) == ("unchecked", 0)
    assert "has ended, and gputui cannot know its exit code. Its log shows finite" in verdict.headline
    assert [notice for notice in verdict.notices if f"read from {Path.cwd()}/{source}" in notice]
    assert len(run.nodes[0].series[HostSeries.RAM_BYTES])


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("print nan > out.txt", "failed", "NaN at step 45"),
        ("tensorboard nan > /dev/null", "failed", "NaN at step 45"),
        ("tensorboard nan folds > /dev/null", "failed", "NaN at step 45"),
        ("print nan gan > out.txt", "failed", "loss_g became NaN at step 45"),
        ("tensorboard nan gan > /dev/null", "failed", "train/g_loss became NaN at step 45"),
        ("tensorboard stop_at_nan > out.txt", "failed", "out.txt has a loss that is not finite: Loss is nan"),
        ("print raise > out.txt 2> err.txt", "crashed", "KeyError: 'mine'"),
        ("tensorboard raise > /dev/null 2> err.txt", "crashed", "KeyError: 'mine'"),
        ("print kill > out.txt & wait", "unchecked", "cannot know its exit code"),
    ],
)
def test_how_it_ended_is_read_from_its_files(job, arguments, status, words):
    verdict = finished(attached(job(arguments)))
    assert (verdict.status, words in verdict.headline) == (status, True), verdict.headline


@pytest.mark.parametrize(("fault", "status"), [("", "unchecked"), ("nan", "failed"), ("raise", "crashed")])
def test_an_earlier_jobs_nan_and_crash_in_the_same_file_are_not_this_ones(job, fault, status):
    crash = 'Traceback (most recent call last):\n  File "old.py", line 1, in <module>\nValueError: old\n'
    Path("nohup.out").write_text("step 1 loss 7\nstep 2 loss nan\nstep 3 loss nan\n" + crash)
    run = attached(job(f"print {fault} >> nohup.out 2>&1"))
    verdict = finished(run)
    assert (verdict.status, run.lead.series[StepSeries.LOSS].first) == (status, 10)
    assert "ValueError" not in verdict.headline
    assert "taken for an earlier job's" in " ".join(verdict.notices)


@pytest.mark.parametrize("way", ["logging", "tensorboard"])
def test_one_loss_at_start_up_does_not_decide_which_file_is_charted(job, way):
    run = attached(job(f"{way} resumed > out.txt"), until=lambda run: "only 1 loss" in str(run.notices))
    assert (finished(run).metrics.steps, run.lead.series[StepSeries.LOSS].first) == (ALL_STEPS, 10)


def test_a_nan_in_an_event_file_is_seen_although_a_text_is_charted():
    code = """
import time, pathlib
from torch.utils.tensorboard import SummaryWriter
print(*(f"step {step} loss {1 / step}" for step in range(1, 31)), sep="\\n", flush=True)
while not pathlib.Path("go on").exists():
    time.sleep(0.05)
with SummaryWriter("runs/a") as writer:
    writer.add_scalar("val_loss", float("nan"), 30)
"""
    with open("out.txt", "w") as output, subprocess.Popen([sys.executable, "-c", code], stdout=output) as job:
        verdict = finished(attached(job.pid))
    assert (verdict.status, "val_loss is not always finite" in verdict.headline) == ("failed", True)


@pytest.mark.parametrize(
    ("after", "status"),
    [
        (["Epoch 1 done, train loss 3", "Epoch 2 Step 1 loss 2"], "failed"),
        (["Initial loss: 4", "Epoch 1 Step 1 loss 2"], "unchecked"),
        (["loss 4", "loss 3", "loss 2"], "unchecked"),
    ],
)
def test_only_a_count_that_starts_again_makes_a_nan_an_earlier_jobs(after, status):
    lines = ["Epoch 1 Step 1 loss 3", "Epoch 1 Step 2 loss nan"]
    with open("job.log", "a") as output, subprocess.Popen(["sleep", "600"], stdout=output) as sleeper:
        print(*lines, *after, sep="\n", file=output, flush=True)
        run = attached(sleeper.pid, until=lambda run: run.notices)
        sleeper.kill()
        assert finished(run).status == status


def test_a_job_that_has_printed_nothing_is_not_blamed_for_an_old_crash():
    Path("nohup.out").write_text('Traceback (most recent call last):\n  File "a.py", line 1\nKeyError: 1\n')
    with open("nohup.out", "a") as output, subprocess.Popen(["sleep", "600"], stdout=output) as sleeper:
        run = attached(sleeper.pid, until=lambda run: run.notices)
        sleeper.kill()
        assert finished(run).status == "unchecked"


def test_a_stop_ends_only_the_watching_and_the_job_loses_nothing_and_gets_no_signal(job):
    pid = job("print 2>&1 | (while read line; do echo $line >> through.txt; done)")
    run = attached(pid, until=lambda run: run.notices)
    assert "goes to a pipe, which gputui cannot read" in run.notices[0].text
    assert "The process was left running" in gputui("stop", run.meta.id, "--grace", "0").stdout
    Path("go on").touch()
    wait_for(lambda: len(Path("through.txt").read_text().splitlines()) == ALL_STEPS)
    assert not Path("signalled").exists()


def test_a_log_can_be_named_and_secrets_are_not_stored(job):
    pid = job("print --api-key hunter2 | (while read line; do echo $line >> through.txt; done)")
    wait_for(Path("through.txt").exists)
    verdict = finished(attached(pid, "--log", "through.txt"))
    assert (verdict.name, verdict.source.command[-1]) == ("outsider.py", "***")
    assert "hunter2" not in Path(verdict.path, "meta.json").read_text()


def test_another_processs_event_file_in_the_same_folder_is_not_taken(job):
    job("tensorboard > /dev/null")
    with subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as sleeper:
        (theirs,) = Path("runs/a").iterdir()
        shutil.copy(theirs, f"events.out.tfevents.{int(time.time()) + 1}.another-host.{sleeper.pid}.0")
        run = attached(sleeper.pid, until=lambda run: run.notices)
        sleeper.kill()
        verdict = finished(run)
    assert (verdict.metrics.steps, verdict.status) == (0, "unchecked")
    assert "No loss was seen" in verdict.headline


def test_a_later_process_with_the_same_id_is_not_watched(job):
    process = describe(job("print > out.txt"))
    folder = launch.start(for_process(replace(process, started=process.started - 100)))
    wait_for(lambda: not folder.is_live())
    verdict = folder.stored_verdict()
    assert (verdict.metrics.steps, verdict.notices) == (
        0,
        ["The process had ended before it could be looked at."],
    )


def test_a_process_that_is_not_there_is_an_error():
    with subprocess.Popen(["true"]) as zombie:
        wait_for(lambda: psutil.Process(zombie.pid).status() == psutil.STATUS_ZOMBIE)
        for pid in (zombie.pid, 2**22 + 1, 10**30):
            done = gputui("attach", pid)
            assert (done.returncode, f"There is no process {pid}" in done.stderr) == (2, True)
    assert not store.scan()[0]


@pytest.mark.parametrize("is_listed", [True, False])
def test_only_the_card_that_nvml_lists_it_on_is_its_card(job, monkeypatch, is_listed):
    pid = job("print > out.txt")
    script = {"cards": 2, "pids": [[2**22 + 1], [pid] * is_listed], "pid_bytes": 3 * 10**9}
    monkeypatch.setenv("SCRIPTED_NVML", json.dumps(script))
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTED_NVML), prepend=os.pathsep)

    def is_known(run):
        own = [len(card.series[GpuSeries.OWN_BYTES]) for card in run.used_cards]
        return any(own) if is_listed else run.has_notice("card")

    run = attached(pid, until=is_known)
    finished(run)
    verdict = verdict_of("show", run.meta.id)
    assert [card.info.index for card in run.used_cards] == [1] * is_listed
    assert verdict["metrics"]["process_vram_gb"] == (3 if is_listed else None)
    assert statuses(verdict)["exit"] == "skip"
    assert ("this process 3.00" in gputui("show", run.meta.id).stdout) == is_listed
