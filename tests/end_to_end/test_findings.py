"""Findings on real scripts, each with its fault planted, and a healthy twin that stays silent."""

from pathlib import Path

import pytest

from gputui.tui.app import GpuTui
from support.commands import SCRIPTS, findings_of, script, sets, statuses, torchrun, verdict_of
from support.recordings import recording, replacing
from support.screens import sees

pytestmark = pytest.mark.forks("gputui", "torch")

SPARSE_UPDATES = """
import torch
from gputui.workload import Training

def build(params, device):
    # Only one row in a hundred gets a gradient, so few weights change whatever their dtype.
    model = torch.nn.Embedding(100, 8, dtype=getattr(torch, params["kept_in"]))
    return Training(
        model=model,
        batch=lambda: torch.tensor([3]),
        loss=lambda model, ids: model(ids).float().square().mean(),
        optimizer=torch.optim.SGD(model.parameters(), lr=params["lr"]),
        autocast=torch.bfloat16,
    )
"""


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ([], {}),
        (["cold"], {}),
        (["slow_data"], {"input_bound": "A step waits 30.0 ms for data, 67% of its time"}),
        (["bursts"], {"input_bound": "for data"}),
        (["slowing"], {"slowing_down": "at first"}),
        (["pauses", "bad_batches"], {"step_spikes": "Every 15 steps", "loss_spike": "near step 50"}),
    ],
)
def test_a_planted_fault_is_named_and_does_not_fail_the_run(faults, expected):
    verdict = verdict_of("run", *script("faults", "cpu", *faults), code=0)
    findings = findings_of(verdict)
    assert set(findings) == set(expected)
    for kind, words in expected.items():
        assert words in findings[kind]
    assert verdict["status"] == "passed"


@pytest.mark.forks("gputui")
def test_ram_that_leaks_is_named_and_a_cache_that_fills_up_is_not():
    leak, cache = (findings_of(verdict_of("run", *script("growing", steps), code=0)) for steps in (32, 14))
    assert "RAM grows by" in leak["memory_growth"]
    assert "memory_growth" not in cache


@pytest.mark.parametrize(
    ("faults", "expected"),
    [([], None), (["slow_rank"], "Rank 1 takes 45.0 ms outside the backward pass, and the others 15.0 ms.")],
)
def test_a_straggler_is_named(faults, expected):
    verdict = verdict_of("run", *torchrun(2), SCRIPTS / "faults.py", "cpu", *faults, code=0)
    assert findings_of(verdict).get("straggler") == expected


@pytest.mark.parametrize(("kept_in", "lr", "vanishing"), [("bfloat16", 1e-6, True), ("float32", 1, False)])
def test_only_weights_that_are_kept_in_bf16_can_have_vanishing_updates(kept_in, lr, vanishing):
    Path("sparse.py").write_text(SPARSE_UPDATES)
    Path("sparse.yaml").write_text("workload: sparse.py:build\nsteps: 20\nparams: {kept_in: x, lr: 1}")
    verdict = verdict_of("--preset", "sparse.yaml", "--device", "cpu", *sets(kept_in=kept_in, lr=lr))
    assert (verdict["environment"]["dtype"], statuses(verdict)["completed"]) == ("bf16", "pass")
    assert verdict["metrics"]["weights_changed_pct"] < 5
    assert ("vanishing_updates" in findings_of(verdict)) == vanishing


async def test_a_finding_shows_on_the_verdict_and_with_the_charts():
    folder = recording("tiny-gpt", replacing("gpusample", sm_pct=3))
    async with GpuTui(folder).run_test(size=(100, 30)) as pilot:
        await sees(pilot, "with and without engine=compile")
        await pilot.press("v", "f")
        await sees(pilot, "fuses small kernels")
