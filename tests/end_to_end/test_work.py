"""Tokens, samples, FLOPs and parameters of scripts, and the groups of a profile."""

import json
import sys
from pathlib import Path

import pytest

from gputui.runs import store
from gputui.tui.app import GpuTui
from support import work
from support.commands import SCRIPTS, gputui, script, torchrun, verdict_of
from support.screens import sees

pytestmark = pytest.mark.forks("gputui", "torch")

LOOPS = ["lora", "compiled_blocks", "by_hand", "gan", "own_kernel"]
"""These show that the figures reach the verdict. tests/probe/test_flops.py has all the loops."""


@pytest.fixture(scope="module")
def bare():
    return work.run_bare("cpu", LOOPS)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_counted_right_and_runs_as_it_does_bare(name, bare):
    work.assert_counted_right("cpu", name, bare[name])


@pytest.mark.forks("gputui", "libraries")
@pytest.mark.parametrize("way", ["trainer", "lightning", "ddp"])
def test_gpt2_is_within_a_few_percent_of_the_usual_formula(way):
    launch = torchrun(2) if way == "ddp" else ["--", sys.executable]
    metrics = verdict_of("run", *launch, SCRIPTS / "fine_tuning.py", way, code=0)["metrics"]
    truth = json.loads(Path("truth.json").read_text())
    assert metrics["flops_per_step"] == pytest.approx(truth["flops"], rel=0.03)
    assert work.per_step(metrics, "tokens_per_s") == pytest.approx(truth["tokens"])
    assert work.per_step(metrics, "throughput") == pytest.approx(truth["samples"])
    assert metrics["parameters"] == metrics["total_parameters"] == truth["parameters"]
    assert (metrics["throughput_unit"], metrics["mfu_pct"], metrics["timed_steps"]) == ("samples/s", None, 6)


@pytest.mark.parametrize("name", list(work.PROFILED))
def test_a_profile_is_grouped_by_kind_and_by_module(name):
    work.assert_profile_is_grouped("cpu", name)


async def test_the_profile_opens_on_the_kinds_with_the_names_and_the_modules_one_key_away():
    report = gputui("run", "--profile", "torch", *script("work", "cpu", "gpt")).stdout
    assert all(word in report for word in ("normalization", "blocks.*.qkv", "aten::mm"))
    async with GpuTui(store.find("last")).run_test(size=(80, 24)) as pilot:
        await sees(pilot, "PASS")
        await pilot.press("p")
        assert "attention" in await sees(pilot, "Operators by kind")
        await pilot.press("k")
        await sees(pilot, "self CPU ▾")
        await pilot.press("k", "enter")
        await sees(pilot, "Operators for ")
        await pilot.press("escape", "m", "slash", *"qkv", "enter")
        assert "mlp" not in await sees(pilot, "blocks.*.qkv")
        await pilot.press("enter")
        await sees(pilot, "blocks.1.qkv")
