"""Sweeps, the search for a batch, and the gate, with real processes."""

import json
import signal
import subprocess

import pytest

from gputui.runs import store
from gputui.tui.app import GpuTui
from support.commands import GPUTUI, gputui, script, statuses, verdict_of
from support.processes import wait_for
from support.recordings import RECORDINGS, recording, rewriting
from support.screens import sees

pytestmark = pytest.mark.forks("gputui", "torch")

PACED = script("paced")


def test_a_sweep_interleaves_and_a_crashed_trial_is_a_row():
    result = verdict_of("sweep", "--vary", "ms=60,10,x", "--repeat", "3", *PACED, "{ms}", code=0)
    slow, fast, crashed = result["groups"]
    assert [group["outcome"] for group in result["groups"]] == ["baseline", "faster", "unclear"]
    assert fast["speedup"] == pytest.approx(6, rel=0.01)
    assert fast["interval"][0] < fast["speedup"] < fast["interval"][1]
    assert (len(slow["runs"]), crashed["speedup"], len(crashed["failures"])) == (3, None, 3)
    runs = store.scan()[0][::-1]
    assert [run.meta.name[3:] for run in runs] == ["60", "10", "x", "x", "10", "60", "60", "10", "x"]
    assert verdict_of("compare", runs[0].meta.sweep) == result
    assert "| ms=10 |" in gputui("compare", runs[0].meta.sweep, "--markdown").stdout


@pytest.mark.forks("torch")  # A fork of gputui would not get SIGHUP.
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_stopping_a_sweep_keeps_the_finished_trials(number):
    sweep = subprocess.Popen(
        [*GPUTUI, "sweep", "--json", "--vary", "ms=1,forever", *PACED, "{ms}"], stdout=subprocess.PIPE
    )
    wait_for(lambda: len(store.scan()[0]) == 2)
    sweep.send_signal(number)
    assert [group["label"] for group in json.loads(sweep.communicate()[0])["groups"]] == ["ms=1"]
    assert sweep.returncode == 130


def test_varying_nproc_gives_scaling_efficiency_and_the_share_of_computation():
    options = [
        "--preset",
        "ddp-mlp",
        "--device",
        "cpu",
        "--steps",
        "15",
        "--vary",
        "nproc=1,2",
        "--repeat",
        "1",
    ]
    one, two = verdict_of("sweep", *options, code=0)["groups"]
    assert (one["scaling_efficiency"], two["scaling_efficiency"]) == (1, two["speedup"] / 2)
    assert all(0 < group["computation_pct"] < 100 for group in (one, two))
    assert verdict_of("show", two["runs"][0])["metrics"]["profile_ms"]["communication"] > 0
    tables = sorted(store.find(two["runs"][0]).profiles.glob("*.csv"))
    assert [table.read_text().splitlines()[1][-8:] for table in tables] == [",0,2,ddp", ",1,2,ddp"]


def test_fit_finds_the_edge_leaves_headroom_and_confirms():
    result = verdict_of("fit", "--max", "500", "--set", "batch_size=16", *PACED, "5", "{batch_size}", code=0)
    assert [trial["value"] for trial in result["trials"]] == [16, 32, 64, 48, 40, 36, 38, 32]
    assert (result["largest"], result["smallest_oom"], result["recommended"]) == (36, 38, 32)
    assert result["trials"][-1]["confirming"]


def test_fit_reports_another_failure_as_such_and_needs_a_bound_on_a_cpu():
    result = verdict_of("fit", "--max", "20", "--set", "batch_size=13", *PACED, "1", "{batch_size}", code=3)
    assert (result["smallest_oom"], "ValueError: unlucky" in result["failure"]) == (None, True)
    assert "--max" in gputui("fit", "--preset", "tiny-gpt", "--device", "cpu").stderr


def test_the_gate_fails_a_slowdown_and_names_what_changed(tmp_path):
    saved = tmp_path / "baseline.json"
    saved.write_text(gputui("run", "--json", "--repeat", "2", *PACED, "30").stdout, encoding="utf-16")
    assert statuses(verdict_of("run", "--baseline", saved, *PACED, "15", code=0))["slowdown"] == "pass"
    assert verdict_of("compare", saved, "last")["groups"][0]["repeats"] == 2
    slower = verdict_of("run", "--baseline", saved, "--repeat", "3", *PACED, "90", code=1)
    assert "95% interval" in slower["headline"]
    assert "Changed since the baseline: command" in slower["notices"][0]
    other = gputui("run", "--baseline", saved, *script("growing", 0))
    assert (other.returncode, "another command, paced.py" in other.stderr) == (2, True)


async def test_the_whole_comparison_by_keys_alone():
    for name, step_ms in (("slow", 50), ("other", 1), ("quick", 5)):
        verdict_of("run", "--name", name, *PACED, step_ms)
    async with GpuTui().run_test(size=(80, 24)) as pilot:
        await sees(pilot, "quick")
        await pilot.press("r", "slash", *"oth", "enter")
        await sees(pilot, "1 of 3 runs")
        await pilot.press("n", *"junk", "enter", "escape", "s")
        await sees(pilot, "by name")
        await pilot.press("home", "d")
        await sees(pilot, "Delete junk")
        await pilot.press("y")
        await sees(pilot, "2 runs")
        await pilot.press("end", "space", "home", "space", "c")
        assert "against slow" in await sees(pilot, "no error bar")
        await pilot.press("x", "n", "r")
        await sees(pilot, "Start 10 runs?")
        await pilot.press("y")
        await sees(pilot, "▲ faster")
        await pilot.press("b")
        assert "against quick" in await sees(pilot, "▼ slower")
        await pilot.press("escape", "escape", "escape", "l")
        await sees(pilot, "Verdict")
        await pilot.press("c")
        await sees(pilot, "Compare")
    assert len(store.scan()[0]) == 12


def test_a_gate_that_cannot_tell_does_not_pass():
    def gate(config):
        config["baseline"] = {"id": "b", "samples": [{"median_step_ms": 10}], "settings": {}}
        config["earlier"] = [{"median_step_ms": 30}]
        config["checks"].update(max_slowdown_pct=10)

    verdict = verdict_of("show", recording(config=gate).path)
    assert (verdict["status"], "too noisy" in verdict["headline"]) == ("unchecked", True)
    done = gputui("run", "--baseline", verdict["path"], "--", "true")
    assert (done.returncode, "another workload" in done.stderr) == (2, True)


def test_steps_that_are_slow_now_and_then_count_and_a_dead_first_run_is_not_the_baseline():
    uneven = rewriting("step_ms", lambda step, ms: 30 * ms if step % 3 == 0 else ms)
    dead = recording("script-leak", lambda record: "step" not in record)
    runs = [dead, recording("script-leak"), recording("script-leak", uneven)]
    for folder in runs:  # Without a count of samples there is no throughput.
        folder.events_path(0).write_text(folder.events_path(0).read_text().replace('"samples": [', '"n": ['))
    result = verdict_of("compare", *(folder.path for folder in runs))
    assert [group["outcome"] for group in result["groups"]] == ["unclear", "baseline", "unclear"]
    assert (result["judged_on"], result["groups"][2]["speedup"] < 0.1) == ("step time", True)


def test_folders_join_into_groups_and_a_real_sweep_shows_the_price_of_tiering():
    groups = [",".join(map(str, RECORDINGS.glob(f"hrm-{name}-*"))) for name in ("baseline", "tiered")]
    plain, tiered = verdict_of("compare", *groups)["groups"]
    assert (tiered["outcome"], tiered["repeats"]) == ("slower", 3)
    assert tiered["peak_mem_gb"] < 0.85 * plain["peak_mem_gb"]


def test_a_trial_with_no_step_does_not_fit():
    result = verdict_of("fit", "--max", "8", "--", "echo", "{batch_size}", code=3)
    assert (result["largest"], "no training step" in result["failure"]) == (None, True)


def test_a_command_can_have_its_own_nproc_and_steps():
    verdict_of(
        "sweep", "--repeat=1", "--vary=nproc=4", "--vary=steps=20", "--", "echo", "{nproc}-{steps}", code=0
    )
    assert store.find("last").output_path().read_text() == "4-20\n"
