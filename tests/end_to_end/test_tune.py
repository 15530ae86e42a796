"""`gputui tune`, from the command to the proof, on the CPU.

The scripts sleep where a real one would work, so that the gains hold on a machine of any speed.
"""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gputui.config.presets import of_command
from gputui.config.resolve import resolve
from gputui.runs import store
from gputui.trials.tune.tuner import Tuner
from gputui.tui.app import GpuTui
from support.commands import GPUTUI, SCRIPTS, gputui, script, strict_json, torchrun, verdict_of
from support.screens import sees, until
from support.tuning import contents, outcomes, reasons, trial_of

pytestmark = pytest.mark.forks("gputui", "torch", "trials")


def tune(only, *command, code=0):
    return verdict_of("tune", "--only", only, "--budget", 4, *command, code=code)


def test_a_slow_loader_is_tuned_and_proved_and_no_trace_is_left(tmp_path):
    Path("whole.pt").write_text("the user's checkpoint")
    before = contents(tmp_path)
    result = tune("workers,tf32", *script("tunable", "plain", "slow", "short"))
    assert (result["speedups"], result["confirmed"], contents(tmp_path)) == (["workers"], True, before)
    assert 1 < result["interval"][0] < result["speedup"] < result["interval"][1]
    assert result["speedup"] == pytest.approx(result["baseline_step_ms"] / result["tuned_step_ms"])
    assert result["steps_compared"] == 0 and 0 < result["first_result_s"] <= result["duration_s"]
    assert result["command"].startswith("gputui run --speedups workers -- ")
    assert result["code"] == 'import gputui\ngputui.speed_up("workers")'
    assert (outcomes(result)["tf32"], outcomes(result)["bf16"]) == ("not_applicable", "not_tried")


@pytest.mark.forks("gputui")
def test_under_the_kernels_guard_workers_load_the_same_data_and_no_trace_is_left(tmp_path, monkeypatch):
    folder = tmp_path / "mine"
    folder.mkdir()
    monkeypatch.chdir(folder)
    Path("whole.pt").write_text("the user's checkpoint")
    before = contents(folder)
    baseline, with_workers = (trial_of(speedups, "plain", "short", steps=30) for speedups in ("", "workers"))
    assert list(with_workers.losses) == list(baseline.losses) != []
    assert with_workers.choice.in_use == ["workers"] and contents(folder) == before


def test_workers_that_would_repeat_samples_are_not_taken():
    result = tune("workers", *script("tunable", "plain", "slow", "counting"))
    assert (result["speedups"], result["speedup"], result["command"]) == ([], 1, None)
    assert "count for itself" in reasons(result)["workers"]


@pytest.mark.parametrize(("trait", "kept"), [("shared_stream", ["workers"]), ("leaky_stream", [])])
def test_a_stream_gets_workers_only_if_it_loses_no_sample(trait, kept, importable):
    importable("sitecustomize", "from gputui.protocol import resources\nresources.cores = lambda: 4")
    result = tune("workers", *script("tunable", "plain", trait))
    assert result["speedups"] == kept
    assert result["steps_compared"] > 0 if kept else "an epoch has" in reasons(result)["workers"]


def test_an_epoch_that_ends_during_the_profile_is_not_reported_as_a_short_one():
    # An epoch has two batches, and a profile takes two steps at least.
    trial = trial_of("", "plain", "stream", "tiny", is_profiled=True)
    (loader,) = trial.loaders
    assert trial.profile and loader.complete == [True] * (len(loader.epochs) - 1) + [False]
    assert {len(epoch) for epoch in loader.epochs[:-1]} == {8}


def test_evaluations_count_and_a_slow_start_does_not():
    result = tune("workers", *script("tunable", "evaluating"))
    assert (result["speedups"], result["epoch_ends_timed"]) == (["workers"], True)
    # Sleeping gives only lower bounds. With no evaluations the tuned step would be 5 ms.
    assert result["tuned_step_ms"] > 14.5 and result["limit"]["pause_ms"] > 9
    assert "pauses" in [change["kind"] for change in result["limit"]["changes"]]


def test_no_gain_is_claimed_from_a_first_epoch_that_fills_a_cache():
    result = tune("workers", *script("tunable", "plain", "slow", "caching"))
    assert result["speedups"] == [] and "fills a cache" in reasons(result)["workers"]


@pytest.mark.parametrize(
    ("fault", "step", "outcome", "words"),
    [
        ("diverge", 280, "changes_results", "the loss is"),
        ("crash", 20, "failed", "no kernel for this type"),
        ("hang", 20, "failed", "It hung after step 20"),
    ],
)
def test_a_faster_trial_that_goes_wrong_is_a_row_with_its_reason(fault, step, outcome, words):
    result = tune("bf16", *script("tunable", "faulty", fault, step))
    assert (result["speedups"], outcomes(result)["bf16"]) == ([], outcome)
    assert words in reasons(result)["bf16"]


def test_lower_precision_is_tried_only_when_it_is_asked_for():
    command = script("tunable", "faulty", "none", 0)
    result = tune("tf32", *command)
    assert (result["speedups"], result["lower_precision"], outcomes(result)["bf16"]) == (
        [],
        ["bf16"],
        "not_tried",
    )
    assert "--lower-precision" in reasons(result)["bf16"]
    config = resolve(of_command(["true"]))
    assert {"tf32", "bf16"} == Tuner(config, lowers_precision=True).search.allowed - Tuner(
        config
    ).search.allowed


@pytest.mark.forks("gputui")
def test_ranks_are_tuned():
    command = [*torchrun(2), SCRIPTS / "tunable.py", "plain", "slow"]
    result = tune("fused_optimizer,workers", *command)
    assert result["failure"] is None and result["baseline_step_ms"] > 16
    assert not any(trial["failure"] for trial in result["trials"])


@pytest.mark.forks()
def test_a_stop_gives_a_result_and_leaves_no_process():
    command = [*GPUTUI, "tune", "--json", "--only", "bf16", *script("tunable", "faulty", "none", 0)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "proving" in line)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        result = strict_json(process.communicate()[0])
    assert (process.returncode, result["stopped"], result["confirmed"]) == (130, True, False)
    assert (result["speedups"], result["interval"]) == (["bf16"], None)
    assert psutil.wait_procs(children, timeout=60)[1] == []


def test_a_budget_that_is_too_short_claims_nothing():
    done = gputui("tune", "--budget", 0.06, "--", sys.executable, "-c", "import time; time.sleep(600)")
    assert done.returncode == 0 and "The budget ended before the baseline" in done.stdout


@pytest.mark.parametrize(
    ("code", "words"), [("raise KeyError('data')", "KeyError: 'data'"), ("print(1)", "no backward pass")]
)
def test_a_command_that_does_not_train_says_why(code, words):
    assert words in verdict_of("tune", "--", sys.executable, "-c", code, code=3)["failure"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--budget", "0", "--", "true"], "above 0"),
        (["--budget", "nan", "--", "true"], "above 0"),
        (["--only", "worker", "--", "true"], "workers"),
        (["--", "no-such-program"], "not found"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    done = gputui("tune", *arguments)
    assert done.returncode == 2 and words in done.stderr


async def test_a_on_a_verdict_asks_tunes_and_then_starts_the_real_run(monkeypatch):
    monkeypatch.setenv("CXX", "no-compiler")  # Compiling would only take time here.
    verdict = verdict_of("run", *script("tunable", "plain", "slow", "short"), code=0)
    assert [finding["remedy"] for finding in verdict["findings"]] == [{"speedups": "auto"}]
    async with GpuTui(store.find("last")).run_test(size=(80, 24)) as pilot:
        await sees(pilot, "a tune")
        await pilot.press("a")
        await sees(pilot, "10 minutes at most")
        await pilot.press("y")
        assert "baseline" in await sees(pilot, "auto")
        screen = await sees(pilot, "× faster", timeout=620)
        assert "results match" in screen
        screen = await sees(pilot, "starts gputui run", timeout=620)
        assert "\n  start-up  " in screen and "\n  r         starts gputui run" in screen
        assert len(store.scan()[0]) == 1
        await pilot.press("r")
        await until(pilot, lambda: len(store.scan()[0]) == 2)
        assert {"workers", "cache_data"} & set(store.find("last").meta.config.speedups)
        await sees(pilot, "Verdict")
