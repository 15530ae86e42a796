"""The presets on a real card."""

import subprocess
import sys

import pytest

from gputui.runs import store
from gputui.tui.app import GpuTui
from support.commands import SCRIPTS, findings_of, series_of, sets, statuses, verdict_of
from support.screens import sees

pytestmark = [pytest.mark.gpu, pytest.mark.alone]

GPT = ["--preset", "tiny-gpt", "--steps", "300"]


def test_qwen_smoke_goes_from_start_to_pass_in_a_real_terminal(terminal, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    terminal.start("--preset", "qwen-smoke", size=(160, 45))
    terminal.expect("Verdict", timeout=600)
    print(terminal.expect("✓ PASS", "Checks", "Figures"))
    terminal.press("v")
    print(terminal.expect("zoom", "whole device", "MHz"))
    terminal.press("q")
    terminal.expect("exit code 0")

    verdict = verdict_of("show", "last")
    assert verdict["environment"]["engine"] == "graph"
    assert {name for name, status in statuses(verdict).items() if status != "pass"} <= {"weights"}
    metrics = verdict["metrics"]
    assert sum(metrics["phase_ms"].values()) == pytest.approx(metrics["median_step_ms"], rel=0.05)


def test_the_graph_engine_trains_as_the_eager_one_does_and_step_times_add_up():
    graph, eager = (series_of(verdict_of(*GPT, *sets(engine=name), code=0)) for name in ("graph", "eager"))
    assert graph["loss"][:20] == pytest.approx(eager["loss"][:20], rel=1e-2)
    for series in (graph, eager):
        wall_ms = 1000 * (series["time"][-1] - series["time"][20])
        assert sum(series["step_ms"][21:]) == pytest.approx(wall_ms, rel=0.03)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("x.sum().item()", "waits for the GPU at"),
        ("torch.cuda.is_current_stream_capturing() and torch.cuda.synchronize()", "captur"),
    ],
)
def test_auto_falls_back_to_eager_and_says_why(plant, call, reason):
    plant(f"""
        gelu = torch.nn.functional.gelu
        torch.nn.functional.gelu = lambda x, **options: ({call}, gelu(x, **options))[1]
    """)
    verdict = verdict_of(*GPT, *sets(checks__max_step_drift_pct="off"), code=0)
    assert verdict["environment"]["engine"] == "eager"
    assert "no CUDA graph" in verdict["headline"]
    assert reason in verdict["notices"][0]


def test_running_out_of_vram_says_what_was_asked_for_and_held(plant):
    plant("torch.empty(2**40, device='cuda')", step=3)
    verdict = verdict_of(*GPT, code=3)
    assert (verdict["cause"]["kind"], verdict["cause"]["step"], verdict["metrics"]["steps"]) == ("oom", 3, 2)
    assert "asked for 4,398.05 GB while holding" in verdict["headline"]


def test_a_hidden_gpu_is_an_error_and_not_a_pass_on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    verdict = verdict_of(*GPT, code=3)
    assert verdict["cause"]["kind"] == "no_gpu"
    assert "CUDA_VISIBLE_DEVICES" in verdict["headline"]


def test_at_batch_8_the_reported_latency_is_that_of_a_synchronized_wall_clock():
    settings = sets(batch_size=8, weights="random", new_tokens=0, steps=15)
    reported_ms = verdict_of("--preset", "phi2-inference", *settings, code=0)["metrics"]["median_step_ms"]
    # In a process of its own: this one would keep its VRAM, and later tests would find the card shared.
    wall_ms = float(subprocess.check_output([sys.executable, SCRIPTS / "phi2_latency.py"]))
    print(f"reported {reported_ms:.1f} ms, wall clock {wall_ms:.1f} ms")
    assert reported_ms == pytest.approx(wall_ms, rel=0.03)


@pytest.mark.parametrize("engine", ["eager", "graph"])
def test_tiering_keeps_the_losses_and_lowers_the_peak(engine):
    settings = sets(engine=engine, steps=20, checks__matches_cpu="no")
    plain, tiered = (verdict_of("--preset", name, *settings) for name in ("hrm-baseline", "hrm-tiered"))
    assert series_of(tiered)["loss"] == pytest.approx(series_of(plain)["loss"], rel=1e-3)
    assert tiered["metrics"]["peak_mem_gb"] <= 0.85 * plain["metrics"]["peak_mem_gb"]


@pytest.mark.parametrize("nproc", [1, 2])
def test_captured_ranks_train_as_ddp_does_and_one_with_its_own_card_uses_nccl(nproc):
    graph, eager = (
        verdict_of("--preset", "ddp-mlp", "--nproc", nproc, *sets(engine=name), code=0)
        for name in ("graph", "eager")
    )
    assert series_of(graph)["loss"] == pytest.approx(series_of(eager)["loss"], rel=1e-4)
    assert graph["environment"]["engine"] == "graph"
    assert nproc > 1 or graph["environment"]["backend"] == "nccl"


def test_if_one_rank_cannot_be_captured_all_fall_back(plant):
    waits = """
        mse = torch.nn.functional.mse_loss
        torch.nn.functional.mse_loss = lambda x, y, **options: (x.sum().item(), mse(x, y, **options))[1]
    """
    plant(waits, rank=1)
    verdict = verdict_of("--preset", "ddp-mlp", code=0)
    assert (verdict["environment"]["engine"], statuses(verdict)["replicas"]) == ("eager", "pass")


def test_decoding_is_captured_or_falls_back_and_says_why(importable):
    command = [
        "--preset",
        "gpt2-inference",
        *sets(weights="random", steps=8, checks__max_step_drift_pct="off"),
    ]
    captured = verdict_of(*command, code=0)
    assert captured["environment"]["engine"] == "graph"
    assert 0 < captured["metrics"]["decode_bandwidth_pct"] < 100
    importable(
        "sitecustomize",
        "import sys\nif 'gputui.worker' in ' '.join(sys.orig_argv[:3]):\n"
        "    import torch.nn.functional as F\n    norm = F.layer_norm\n"
        "    F.layer_norm = lambda x, *more: (x.sum().item(), norm(x, *more))[1]",
    )
    eager = verdict_of(*command, code=0)
    assert eager["environment"]["engine"] == "eager" and "Decoding fell back" in eager["notices"][-1]
    assert "cannot be captured" in verdict_of(*command, *sets(engine="graph"), code=3)["headline"]


async def test_launch_bound_leads_to_the_graph_engine_and_a_measured_speedup():
    settings = sets(engine="eager", weights="random", checks__matches_cpu="no")
    assert "launch_bound" in findings_of(verdict_of("--preset", "qwen-smoke", *settings))
    async with GpuTui(store.find("last")).run_test(size=(130, 38)) as pilot:
        await sees(pilot, "with and without engine=graph")
        await pilot.press("a")
        print(await sees(pilot, "▲ faster", timeout=400))
