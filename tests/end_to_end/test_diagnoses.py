"""Why real scripts die or do not learn: silent bugs, standstills, the first NaN and the root cause."""

import sys
from pathlib import Path

import pytest

from gputui.tui.app import GpuTui
from support import diagnoses
from support.commands import SCRIPTED_NVML, script, series_of, sets, statuses, tiny, verdict_of
from support.recordings import recording
from support.screens import sees, shown

pytestmark = pytest.mark.forks("gputui", "torch")

DYING_WORKER = """
import os, signal, time, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 99

    def __getitem__(self, index):
        if index == 20:
            time.sleep(1); {fault}
        return torch.ones(4)

model = torch.nn.Linear(4, 1)
for batch in torch.utils.data.DataLoader(Rows(), 2, num_workers=1):
    model(batch).sum().backward()
"""

REFUSED_NAN = """import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(9):
    out = model(torch.randn(4, 4)).sigmoid()
    out = (out - int(step == 5)).sqrt()
    {loss}.backward()
    optimizer.step()
"""


def test_each_mistake_is_named_at_its_line():
    diagnoses.assert_each_mistake_is_named_at_its_line("cpu")


def test_the_healthy_twins_are_silent():
    diagnoses.assert_the_healthy_twins_are_silent("cpu")


@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ("right", []),
        ("by_hand", []),
        ("no_sampler", ["duplicate_batches"]),
        ("past_the_wrapper", ["replicas_differ"]),
    ],
)
def test_ranks_are_compared(way, expected):
    diagnoses.assert_replicas_show("cpu", way, expected)


@pytest.mark.parametrize("library", ["trainer", "lightning"])
@pytest.mark.forks("gputui", "libraries")
def test_a_plain_job_is_silent(library):
    diagnoses.assert_a_plain_job_is_silent(library)


@pytest.mark.parametrize(("visible", "expected"), [(None, ["gpu_unused"]), ("", [])])
def test_training_on_the_cpu_beside_a_card_is_named_unless_it_is_hidden(monkeypatch, visible, expected):
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTED_NVML), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    verdict = verdict_of("run", *script("standstills", "cpu", "healthy"), code=0)
    assert list(diagnoses.silent_bugs(verdict)) == expected


@pytest.mark.parametrize("way", diagnoses.STANDSTILLS)
def test_a_run_that_cannot_have_trained_fails_and_says_why(way):
    diagnoses.assert_a_standstill_fails("cpu", way)


@pytest.mark.parametrize("way", ["late_start", "rising", "late_gradients", "wound_forward"])
def test_a_loss_that_only_fails_to_fall_is_no_failure(way):
    assert statuses(verdict_of("run", *script("standstills", "cpu", way), code=0))["learning"] == "pass"


def test_the_learning_check_can_be_turned_off():
    verdict = verdict_of("run", *sets(checks__learning="off"), *script("standstills", "cpu", "no_rate"))
    assert (verdict["status"], "learning" in statuses(verdict)) == ("passed", False)


@pytest.mark.forks("gputui")
def test_each_nan_is_traced():
    diagnoses.assert_each_nan_is_traced("cpu")


def test_masks_and_overflows_are_not_blamed():
    diagnoses.assert_masks_and_overflows_are_not_blamed("cpu")


def test_the_nan_profile_changes_no_loss():
    job = script("nans", "cpu", "healthy")
    plain, traced = verdict_of("run", *job), verdict_of("run", "--profile", "nan", *job)
    assert series_of(traced)["loss"] == series_of(plain)["loss"]


@pytest.mark.parametrize(
    ("library", "module", "file"),
    [
        ("trainer", "bert.encoder.layer.1.output.LayerNorm", "modeling_bert.py"),
        ("lightning", "net.1", "libraries.py"),
    ],
)
@pytest.mark.forks("gputui", "libraries")
def test_a_nan_is_traced_inside_a_library(library, module, file):
    origin = verdict_of("run", "--profile", "nan", *script("libraries", library, "nan"))["cause"]["origin"]
    assert (origin["where"], origin["module"], origin["line"].split(":")[0]) == ("forward", module, file)


@pytest.mark.parametrize(
    "loss",
    ["torch.nn.BCELoss()(out, torch.ones(4, 1))", "torch.distributions.Normal(out, 1).log_prob(out).sum()"],
)
def test_a_nan_that_raises_before_any_backward_pass_is_traced(loss):
    Path("job.py").write_text(REFUSED_NAN.format(loss=loss))
    verdict = verdict_of("run", "--profile", "nan", "--", sys.executable, "job.py", code=1)
    assert "as NaN from sqrt (job.py:6)" in " ".join([verdict["headline"], *verdict["notices"]])


def test_a_presets_nan_is_traced(plant):
    plant("weights[0].grad.fill_(float('nan'))", step=5)
    assert verdict_of(*tiny(20), "--profile", "nan", code=1)["cause"]["origin"]["where"] == "update"


def test_the_memory_profile_says_that_it_needs_a_card():
    verdict = verdict_of("run", "--profile", "memory", *script("standstills", "cpu", "healthy"), code=0)
    assert verdict["notices"] == ["There is no memory profile: it needs a CUDA device."]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "A DataLoader worker that was killed"),
        ("os.kill(os.getpid(), signal.SIGBUS)", "A lack of shared memory"),
        ("{}['label']", "KeyError: 'label' (job.py, line 10)"),
    ],
)
def test_a_workers_death_is_the_cause_and_not_what_follows_from_it(fault, words):
    Path("job.py").write_text(DYING_WORKER.format(fault=fault))
    assert words in verdict_of("run", "--", sys.executable, "job.py", code=1)["headline"]


async def test_one_key_runs_a_nan_again_with_its_profile_after_asking():
    verdict = verdict_of("run", *script("nans", "cpu", "forward"), code=1)
    async with GpuTui(diagnoses.run_of(verdict).folder).run_test(size=(120, 40)) as pilot:
        await sees(pilot, "runs it again with --profile nan")
        await pilot.press("w")
        await sees(pilot, "again, with --profile nan?")
        await pilot.press("y")
        await sees(pilot, "It arose in the forward pass, in blocks.1.1")
        assert "runs it again with" not in shown(pilot.app)


@pytest.mark.parametrize("size", [(80, 24), (160, 45)])
async def test_a_recorded_full_card_shows_where_the_memory_went(size):
    async with GpuTui(recording("script-oom")).run_test(size=size) as pilot:
        await sees(pilot, "Activations take the most, 2.89 GB")
        await sees(pilot, "VRAM when it ran out")
        await sees(pilot, "optimizer 1.07")
        await sees(pilot, "2.15  ━━━━━━━━  4")


@pytest.mark.parametrize("size", [(80, 24), (160, 45)])
async def test_the_vram_panel_of_a_recorded_healthy_run_has_the_split(size):
    async with GpuTui(recording("script-fits")).run_test(size=size) as pilot:
        await sees(pilot, "PASS")
        await pilot.press("v")
        await sees(pilot, "grad")
        await sees(pilot, "cache")
