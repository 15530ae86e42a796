"""The profilers, on presets and on unmodified scripts."""

import csv
import json
import os
import sys
from pathlib import Path

import pytest

from gputui.runs.folder import RunFolder
from gputui.runs.run import Run
from gputui.tui.app import GpuTui
from support.commands import gputui, script, series_of, sets, tiny, verdict_of
from support.processes import wait_for_steps
from support.screens import sees

pytestmark = pytest.mark.forks("gputui", "torch")


def files(verdict, pattern):
    return sorted(Path(verdict["path"], "profiles").glob(pattern))


def test_a_matmul_loop_is_mostly_computation_and_profiled_steps_are_not_timed():
    verdict = verdict_of("run", "--profile", "torch", *script("matmul", "cpu", 14), code=0)
    split_ms = verdict["metrics"]["profile_ms"]
    assert max(split_ms, key=split_ms.get) == "computation"
    assert (len(series_of(verdict)["profiled"]), verdict["metrics"]["timed_steps"]) == (5, 14 - 2 - 5)
    (table,), (trace,) = files(verdict, "*.csv"), files(verdict, "*.json")
    top = next(csv.DictReader(table.read_text().splitlines()))
    assert (top["name"], top["calls"], top["rank"], top["strategy"]) == ("aten::mm", "5.0", "0", "single")
    assert (
        sum(event.get("name") == "aten::mm" for event in json.loads(trace.read_text())["traceEvents"]) == 15
    )


def test_a_script_that_ends_early_gives_the_steps_that_were_recorded():
    verdict = verdict_of("run", "--profile", "torch", *script("matmul", "cpu", 8), code=0)
    profile = Run(RunFolder(Path(verdict["path"]))).lead.profiles["torch"]
    assert (profile.steps, next(row.calls for row in profile.operators if row.name == "aten::mm")) == (2, 5)


def test_two_profiled_presets_compare_by_operator_and_a_short_run_says_that_it_was_cut():
    short, wide = (verdict_of(*tiny(4, width=width), "--profile", "torch") for width in (32, 512))
    assert "wait 2, warm-up 1, active 1" in short["notices"][0]
    lines = gputui("compare", short["id"], wide["id"]).stdout.partition("self CPU ms a step")[2].splitlines()
    assert any("+" in line and "aten::mm" in line for line in lines)


def test_the_variable_starts_pyinstrument(monkeypatch):
    monkeypatch.setenv("PYINSTRUMENT_PROFILER", "1")
    verdict = verdict_of("run", *script("matmul", "cpu", 12), code=0)
    assert all("multiply" in page.read_text() for page in files(verdict, "python-*"))
    assert [page.suffix for page in files(verdict, "*")] == [".html", ".txt"]


def test_nvtx_runs_under_nsys_or_prints_the_command(tmp_path, monkeypatch):
    command = ["--profile", "nvtx", "--", sys.executable, "-c", "import gputui; gputui.step(1)"]
    monkeypatch.setenv("PATH", str(tmp_path))
    advice, refusal = verdict_of("run", *command, code=0)["notices"]
    assert "nsys profile --trace=cuda,nvtx gputui run --json --profile nvtx --" in advice
    assert "need a CUDA device" in refusal
    nsys = tmp_path / "nsys"
    nsys.write_text('#!/bin/sh\n: > "${4#--output=}.nsys-rep"\nshift 4\nexec "$@"\n')
    os.chmod(nsys, 0o700)
    assert len(files(verdict_of("run", *command, code=0), "*.nsys-rep")) == 1


async def test_p_profiles_a_live_script_and_the_screen_sorts_filters_and_folds():
    gputui("run", "--detach", *script("matmul", "cpu", 10**6))
    folder = wait_for_steps().folder
    async with GpuTui(folder).run_test(size=(80, 24)) as pilot:
        await sees(pilot, "Step time")
        await pilot.press("p")
        assert "aten::mm" in await sees(pilot, "computation")
        await pilot.press("s", "s")
        await sees(pilot, "calls ▾")
        await pilot.press("slash", *"mean", "enter")
        assert "aten::mm" not in await sees(pilot, "aten::mean")
        await pilot.press("y")
        await sees(pilot, "multiply")
        await pilot.press("enter")
        assert "multiply" not in await sees(pilot, "▸ <module>")
        await pilot.press("escape", "p", "n")
        await sees(pilot, "multiply")
    assert "aten::mm" in gputui("profile", "last").stdout
    assert len(list(folder.profiles.glob("*.csv"))) == 2


def test_a_bad_profile_setting_is_named():
    assert "Did you mean 'profile.wait'" in gputui(*tiny(), *sets(profile__wiat=1)).stderr


@pytest.mark.parametrize("wait", [3, 5, 7])
def test_a_scripts_own_profiler_comes_first(wait):
    done = gputui("run", "--profile", "torch", *script("profiled_and_forking", wait))
    assert (done.returncode, "own operators: 3" in done.stdout) == (0, True)
    assert "a profiler of its own" in done.stdout


@pytest.mark.parametrize("kind", ["torch", "python"])
def test_a_worker_that_is_forked_during_a_profile_does_not_record(kind):
    assert (
        "worker records: False" in gputui("run", "--profile", kind, *script("profiled_and_forking", 0)).stdout
    )
