"""Each finding, with its fault planted, and a healthy twin that stays silent. test_gpu.py has the GPU's."""

import sys

import pytest
from screens import sees
from support import SCRIPTS, both, findings_of, recording, replacing, rewriting, script, sets, verdict_of

from gputui.analysis.judge import judge
from gputui.runs.run import Run
from gputui.trials.sweep import with_and_without
from gputui.tui.app import GpuTui

# Other tests share the cores, so any script here may really falter. The recordings are these kinds' twins.
OF_THE_MACHINE = {"slowing_down", "step_spikes"}


def found(name="qwen-smoke", edit=None):
    return {finding.kind: finding for finding in judge(Run(recording(name, edit))).findings}


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        (["cache"], {}),
        (["cold", "tiny"], {}),
        (["slow_data", "tiny"], {"input_bound": "A step waits 3"}),
        (["bursts", "tiny"], {"input_bound": "for data"}),
        (["slowing", "tiny"], {"slowing_down": "at first"}),
        (["pauses", "bad_batches"], {"step_spikes": "Every 15 steps", "loss_spike": "near step 50"}),
        (["leak", "slow_data", "tiny"], {"memory_growth": "RAM grows by", "input_bound": "for data"}),
    ],
)
def test_a_planted_fault_is_named_and_does_not_fail_the_run(faults, expected):
    verdict = verdict_of("run", *script("faults", "cpu", *faults), code=0)
    findings = findings_of(verdict)
    assert set(findings) - OF_THE_MACHINE == set(expected) - OF_THE_MACHINE
    for kind, words in expected.items():
        assert words in findings[kind]
    assert verdict["status"] == "passed"


@pytest.mark.parametrize("faults", [[], ["slow_rank"]])
def test_a_straggler_is_named(faults):
    options = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options, SCRIPTS / "faults.py"]
    findings = findings_of(verdict_of("run", "--", *torchrun, "cpu", "tiny", *faults, code=0))
    assert findings.get("straggler", "")[:6] == "Rank 1" * bool(faults)


def test_updates_that_round_away_in_bf16_are_named():
    for lr, vanishing in (("1e-6", True), ("1e-3", False)):
        settings = sets(dtype="bf16", lr=lr, steps=1)
        findings = findings_of(verdict_of("--preset", "smollm-smoke", "--device", "cpu", *settings))
        assert ("vanishing_updates" in findings) == vanishing


@pytest.mark.parametrize("name", ["qwen-smoke", "tiny-gpt", "gpu-check", "script-healthy"])
def test_healthy_runs_on_a_real_card_are_silent(name):
    assert found(name) == {}


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("qwen-eager", "launch_bound", "busy 17% of the time"),
        ("script-syncs", "host_sync", "200 times a step, at faults.py:45"),
        ("script-slow-data", "input_bound", "84% of its time"),
        ("script-leak", "memory_growth", "4.00 MB a step, and would run out near step 21,000"),
    ],
)
def test_faults_that_were_planted_on_a_real_card(name, kind, words):
    findings = found(name)
    assert list(findings) == [kind]
    assert words in findings[kind].what


def test_a_profilers_pause_is_not_in_the_gpus_figures():
    assert judge(Run(recording("script-syncs"))).metrics.gpu_busy_pct == 43


def processes(listed, own):
    return lambda record: record.update(processes=listed, own_processes=own) if "busy_pct" in record else None


def filling(name, share):
    return rewriting(name, lambda step, value: share * 150)


CARD_FAULTS = [
    (replacing("gpusample", clock_events=0x20), "throttled", "held back by thermal slowdown, at"),
    (replacing("gpusample", clock_events=0x4), None, ""),
    (processes(2, 1), "shared_gpu", "with 1 other process."),
    (processes(3, 0), "shared_gpu", "2 other processes (owner unknown)"),
    (processes(1, 0), None, ""),
    (replacing("gpusample", sm_pct=0.8), "launch_bound", "100% busy, but its SMs are only 1% active"),
    (both(replacing("gpusample", busy_pct=0), lambda record: record.pop("sm_pct", 0) or None), None, ""),
    (rewriting("allocated_gb", lambda step, value: value + step / 1000), "memory_growth", "1.00 MB a step"),
    (rewriting("allocated_gb", lambda step, value: value + min(step, 500) / 1000), None, ""),
    (filling("peak_mem_gb", 0.95), "near_oom", "peaked at 142 of"),
    (filling("reserved_gb", 0.95), "near_oom", "fragmented"),
    (
        rewriting("loss", lambda step, v: v * 1.2 ** max(step - 1900, 0)),
        "loss_spike",
        "diverged after step 1,9",
    ),
    (rewriting("loss", lambda step, v: v + 5 * (step % 400 < 5 < step)), None, ""),
    (filling("peak_mem_gb", 0.8), None, ""),
    (both(replacing("facts", dtype="fp32"), replacing("gpusample", tensor_pct=0)), "fp32_matmul", "are idle"),
    (replacing("facts", dtype="fp32"), None, ""),
]


@pytest.mark.parametrize(("edit", "kind", "words"), CARD_FAULTS)
def test_a_scripted_card(edit, kind, words):
    findings = found("tiny-gpt", edit)
    assert list(findings) == [kind] * bool(kind)
    assert all(words in finding.what for finding in findings.values())


async def test_a_finding_shows_on_the_verdict_and_with_the_charts():
    folder = recording("tiny-gpt", replacing("gpusample", sm_pct=3))
    async with GpuTui(folder).run_test(size=(100, 30)) as pilot:
        await sees(pilot, "with and without engine=compile")
        await pilot.press("v", "f")
        await sees(pilot, "fuses small kernels")


def test_the_remedy_is_tried_against_the_settings_that_ran_without_the_profiler():
    run = Run(recording("profiled"))
    before, after = with_and_without(run.meta, run.config, judge(run).findings[0].remedy)
    assert (before.label, after.label) == ("engine=eager", "engine=graph")
    assert after.config.params == run.config.params | {"engine": "graph"}
    assert (before.config.profile.kind, before.config.steps) == (None, 500)
