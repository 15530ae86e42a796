"""A script's own metrics, its progress and its pauses, with the real libraries."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from gputui.runs import store
from gputui.tui.app import GpuTui
from support.commands import SCRIPTS, findings_of, gputui, script, series_of, torchrun, verdict_of
from support.reporting import assert_shows_what_was_told, progress_of
from support.screens import sees

pytestmark = pytest.mark.forks("gputui", "torch")


def run(*arguments, code=0):
    return verdict_of("run", *script("reporting", *arguments), code=code)


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_a_metric_that_goes_to_every_tracker_is_taken_once(mode):
    verdict = verdict_of(
        "run", "--pattern", r"<<(?P<square>\d+)>>", *script("reporting", "trackers", mode), code=0
    )
    assert_shows_what_was_told(verdict)
    logged = verdict["metrics"]["logged"]
    assert set(logged) == {"val_loss", "logits/spread", "top", "seen", "width", "low", "twice", "square"}
    assert (logged["square"]["max"], logged["square"]["max_step"]) == (36, 60)
    assert len(series_of(verdict)["val_loss"]) == 6
    assert (verdict["status"], progress_of(verdict)) == ("passed", (60, 60, 6, 6))


def test_a_nan_that_only_a_tracker_gets_bars_a_pass():
    verdict = run("trackers", "disabled", "nan")
    assert verdict["status"] == "unchecked"
    assert "as NaN at step 40" in verdict["headline"]


@pytest.mark.parametrize(
    ("library", "names", "before"),
    [
        ("trainer", {"eval_accuracy", "logged_loss", "train_loss", "grad_norm", "learning_rate"}, 25),
        ("lightning", {"val_acc", "train_loss_step", "train_loss_epoch"}, 30),
    ],
)
@pytest.mark.forks("gputui", "libraries")
def test_a_library_shows_its_own_figures_and_its_own_steps_after_a_resume(library, names, before):
    verdict = run(library)
    assert_shows_what_was_told(verdict)
    assert set(verdict["metrics"]["logged"]) == {"val_loss", *names}
    assert progress_of(verdict) == (80, 80, 8, 8)
    assert verdict["metrics"]["total_steps_estimated"] is False
    assert "overfitting" in findings_of(verdict)
    assert min(verdict["metrics"]["time_pct"][part] for part in ("evaluation", "checkpoint")) > 0

    resumed = run(library, "resume")
    assert_shows_what_was_told(resumed)
    assert (resumed["status"], progress_of(resumed)) == ("passed", (80, 80, 8, 8))
    assert f"in steps {before + 1} to 80" in resumed["headline"]


@pytest.mark.forks("gputui", "libraries")
def test_what_lightnings_tuner_logs_is_left_out_and_its_blow_up_is_no_spike():
    verdict = run("lightning", "lr_find")
    told = [value for _, value in json.loads(Path("told.json").read_text())["val_loss"]]
    assert series_of(verdict)["val_loss"] == pytest.approx(told, rel=1e-5)
    assert verdict["metrics"]["total_steps"] == verdict["metrics"]["steps"] > 80
    assert "loss_spike" not in findings_of(verdict)


def test_a_loop_that_prints_shows_its_own_figures_and_its_own_steps_after_a_resume():
    verdict = run("by_iterations")
    assert_shows_what_was_told(verdict)
    assert progress_of(verdict) == (101, None, None, None)

    resumed = run("by_iterations", "resume")
    assert_shows_what_was_told(resumed)
    assert (resumed["status"], resumed["metrics"]["steps_before"], resumed["metrics"]["steps"]) == (
        "passed",
        100,
        201,
    )
    assert run("by_iterations", "resume", "nan", code=1)["cause"]["step"] == 251


@pytest.mark.parametrize("options", [[], ["quiet"]])
def test_episodes_that_grow_are_no_slowdown_and_no_evaluation(options):
    verdict = run("episodes", *options)
    assert (findings_of(verdict), verdict["metrics"]["time_pct"]["evaluation"]) == ({}, 0)
    if not options:
        assert_shows_what_was_told(verdict)
        assert verdict["metrics"]["total_steps"] == 120


@pytest.mark.parametrize(
    ("options", "total", "epochs"),
    [
        (["whole_bar"], 200, None),
        (["outer_bar", "inner_bar"], 200, 10),
        (["heading", "at_once"], 200, 10),
        (["cycle"], 200, None),
        (["cosine"], 200, 10),
        (["inner_bar"], None, None),
        (["inner_bar", "at_once"], None, None),
        (["warm_up"], None, None),
    ],
)
def test_the_length_of_a_plain_loop_is_an_estimate_and_never_one_epochs(options, total, epochs):
    verdict = run("planned", *options, code=9)
    steps, epoch = (15, 1) if "at_once" in options else (50, 3)
    assert progress_of(verdict) == (steps, total, epoch, epochs)
    assert verdict["metrics"]["total_steps_estimated"] is (True if total else None)


@pytest.mark.parametrize("options", [[], ["no_loader"], ["never_eval"], ["never_eval", "no_loader"]])
def test_the_time_adds_up_with_evaluations_and_checkpoints_named(options):
    verdict = run("pausing", *options)
    expected = dict.fromkeys(("backward", "optimizer", "other"), 0)
    expected |= {"data": 10, "forward": 40, "evaluation": 35, "checkpoint": 15}
    assert verdict["metrics"]["time_pct"] == pytest.approx(expected, abs=2.5)
    assert sum(verdict["metrics"]["time_pct"].values()) == pytest.approx(100)
    spikes = findings_of(verdict)["step_spikes"]
    assert "Every 20 steps" in spikes
    assert "evaluation takes 3" in spikes
    assert ", saving checkpoints 1" in spikes


@pytest.mark.parametrize("options", [[], ["no_loader"]])
def test_what_follows_the_printed_result_is_no_evaluation(options):
    time_pct = run("pausing", "drawing", *options)["metrics"]["time_pct"]
    assert (time_pct["evaluation"], time_pct["other"]) == pytest.approx((17.5, 50), abs=3)


def test_two_writers_with_the_same_tags_are_told_apart_by_their_folders():
    Path("job.py").write_text(
        "import torch\n"
        "from torch.utils.tensorboard import SummaryWriter\n"
        "writers = [SummaryWriter(folder) for folder in ('tb/train', 'tb/val', 'experiments/test')]\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "optimizer = torch.optim.SGD([weight], 0.1)\n"
        "for step in range(1, 6):\n"
        "    optimizer.zero_grad(); weight.square().sum().backward(); optimizer.step()\n"
        "    for index, (writer, tag) in enumerate(zip(writers, ('loss', 'loss', 'size'))):\n"
        "        writer.add_scalar(tag, 10 * index + step, step)\n"
    )
    logged = verdict_of("run", "--", sys.executable, "job.py", code=0)["metrics"]["logged"]
    assert {name: one["last"] for name, one in logged.items()} == {
        "logged_loss": 5,
        "val_loss": 15,
        "size": 25,
    }


def test_the_loss_that_is_read_is_the_mean_over_the_ranks_and_the_old_keys_keep_their_meaning():
    Path("ranks.py").write_text(
        "import os, torch\n"
        "torch.distributed.init_process_group('gloo')\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "for step in range(100):\n"
        "    (weight.sum() * (100 - step + 50 * int(os.environ['RANK']))).backward()\n"
    )
    metrics = verdict_of("run", *torchrun(2), "ranks.py")["metrics"]
    assert (metrics["initial_loss"], metrics["final_loss"]) == (100, 1)
    assert (metrics["early_loss"], metrics["late_loss"]) == (120.5, 30.5)


def test_the_output_and_the_results_are_the_same_as_bare():
    command = [sys.executable, SCRIPTS / "reporting.py", "by_iterations"]
    bare = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert Path(run("by_iterations")["path"], "output.log").read_text() == bare


def test_a_library_that_cannot_be_hooked_costs_only_its_metrics():
    Path("transformers").mkdir()
    Path("transformers/__init__.py").touch()
    Path("transformers/trainer.py").touch()
    Path("job.py").write_text(
        "import torch, transformers.trainer\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "for step in range(5): weight.sum().backward()\n"
    )
    verdict = verdict_of("run", "--", sys.executable, "job.py", code=0)
    assert verdict["status"] == "passed"
    assert "could not be read" in verdict["notices"][0]


async def test_the_first_page_stays_the_four_panels_and_the_others_can_be_searched():
    verdict = run("trackers", "disabled")
    assert (
        "PASS covers its exit code, finite losses and weights that change"
        in gputui("show", "--headless", verdict["id"]).stdout
    )
    async with GpuTui(store.scan()[0][0]).run_test(size=(80, 24)) as pilot:
        await sees(pilot, "PASS covers")
        await pilot.press("v")
        for words in ("epoch 6/6", "60/60", "● best", "Step time", "RAM", "CPU"):
            await sees(pilot, words)
        await pilot.press("n")
        await sees(pilot, "page 2/")
        await pilot.press("slash", *"wid")
        await sees(pilot, "constant")
        await pilot.press("backspace", "backspace", "backspace", *"twi", "enter")
        await sees(pilot, "─ twice")
