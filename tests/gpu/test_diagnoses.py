"""Silent bugs, the first NaN, and where the memory went, on a real card."""

import json
import pickle
import re
import sys
from pathlib import Path

import pytest

from support import diagnoses
from support.commands import gputui, script, sets, verdict_of

pytestmark = pytest.mark.gpu

BAD_LABEL = """
import atexit, sys, torch
atexit.register(print, "The script's own exit handler ran.")
model = torch.nn.Linear(4, 3).cuda()
optimizer = torch.optim.SGD(model.parameters())
for step in range(1, 999):
    labels = torch.full((2,), 7 if step == int(sys.argv[1]) else 0, device="cuda")
    loss = torch.nn.functional.cross_entropy(model(torch.ones(2, 4, device="cuda")), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loss.item()
"""
BYTES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def test_each_mistake_is_named_at_its_line():
    diagnoses.assert_each_mistake_is_named_at_its_line("cuda")


def test_the_healthy_twins_are_silent():
    diagnoses.assert_the_healthy_twins_are_silent("cuda")


@pytest.mark.parametrize(("way", "expected"), [("right", []), ("past_the_wrapper", ["replicas_differ"])])
def test_ranks_are_compared(way, expected):
    diagnoses.assert_replicas_show("cuda", way, expected)


@pytest.mark.parametrize("library", ["trainer", "lightning"])
def test_a_plain_job_is_silent(library):
    diagnoses.assert_a_plain_job_is_silent(library)


@pytest.mark.parametrize("way", ["no_rate", "all_skipped", "hidden_nan", "no_backward", "only_decay"])
def test_a_run_that_cannot_have_trained_fails_and_says_why(way):
    diagnoses.assert_a_standstill_fails("cuda", way)


def test_training_on_the_cpu_beside_a_card_is_named():
    verdict = verdict_of("run", *script("standstills", "cpu", "healthy"), code=0)
    assert list(diagnoses.silent_bugs(verdict)) == ["gpu_unused"]


def test_each_nan_is_traced():
    diagnoses.assert_each_nan_is_traced("cuda")


def test_masks_and_overflows_are_not_blamed():
    diagnoses.assert_masks_and_overflows_are_not_blamed("cuda")


@pytest.mark.parametrize("step", [2, 200])
def test_a_real_device_side_assert_is_quoted_and_the_script_exits_as_it_does_bare(step):
    verdict = verdict_of("run", "--", sys.executable, "-c", BAD_LABEL, step, code=1)
    # The host may have ended the step before it learns of the error.
    assert verdict["cause"]["step"] in (step, step + 1)
    assert "Assertion `t >= 0 && t < n_classes` failed" in verdict["headline"]
    assert "own exit handler ran" in diagnoses.run_of(verdict).folder.output_path().read_text()


def stated_gb(verdict, words):
    """A size from torch's own message."""
    size, unit = re.search(rf"([\d.]+) (\w+) is {words} by PyTorch", verdict["cause"]["stack"]).groups()
    return float(size) * BYTES[unit] / 1e9


def assert_it_holds_the_scripts_own_sizes(split):
    own = json.loads(Path("sizes.json").read_text())
    assert {part: split[part] for part in own} == pytest.approx(own, rel=0.02)


@pytest.mark.parametrize(
    ("way", "advice"), [("weights", "quantized"), ("optimizer", "8-bit"), ("activations", "checkpointing")]
)
def test_a_full_card_is_split_as_torch_holds_it(way, advice):
    verdict = verdict_of("run", *script("full_card", way), code=1)
    split, allocated_gb = verdict["metrics"]["memory_gb"], stated_gb(verdict, "allocated")
    assert_it_holds_the_scripts_own_sizes(split)
    assert sum(split.values()) - split["cached"] == pytest.approx(allocated_gb, rel=0.02)
    assert sum(split.values()) == pytest.approx(allocated_gb + stated_gb(verdict, "reserved"), rel=0.02)
    assert (verdict["cause"]["kind"], max(split, key=split.get)) == ("oom", way)
    assert advice in verdict["cause"]["advice"]


def test_a_healthy_run_has_the_split_too():
    verdict = verdict_of("run", *script("full_card", "fits"), code=0)
    split = verdict["metrics"]["memory_gb"]
    assert_it_holds_the_scripts_own_sizes(split)
    assert sum(split.values()) - split["cached"] == pytest.approx(verdict["metrics"]["peak_mem_gb"], rel=0.02)
    assert "opt" in gputui("show", "last").stdout.partition("VRAM")[2]


@pytest.mark.parametrize("way", ["activations", "fits"])
def test_the_memory_profile_names_the_module_and_the_line_and_keeps_the_snapshot(way):
    verdict = verdict_of("run", "--profile", "memory", *script("full_card", way))
    modules, lines = verdict["metrics"]["memory_by_module_gb"], verdict["metrics"]["memory_by_line_gb"]
    ((_, number),) = diagnoses.blamed("full_card")
    # The input of sin() is kept for the backward pass: 16 times 4,096 floats for each row.
    kept_gb = (8192 if way == "activations" else 1024) * 16 * 4096 * 4 / 1e9
    assert max(modules, key=modules.get) == "4"
    assert modules["4"] == lines[f"full_card.py:{number}"] == pytest.approx(kept_gb, rel=0.1)
    snapshot = max(Path(verdict["path"], "profiles").glob("memory-*.pickle"))
    assert pickle.loads(snapshot.read_bytes())["segments"]


@pytest.mark.parametrize("profile", [[], ["--profile", "memory"], ["--profile", "nan"]])
def test_a_preset_has_the_split(profile):
    verdict = verdict_of("--preset", "tiny-gpt", *sets(steps=60), *profile)
    split = verdict["metrics"]["memory_gb"]
    assert split["optimizer"] == pytest.approx(2 * split["weights"], rel=0.05)
    assert split["gradients"] == pytest.approx(split["weights"], rel=0.05)
    assert bool(verdict["metrics"]["memory_by_line_gb"]) == ("memory" in profile)
