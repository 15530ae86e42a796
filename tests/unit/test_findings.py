"""Findings on runs that were recorded on a real card, some with a fault written in."""

import pytest

from gputui.analysis.judge import judge
from gputui.runs.run import Run
from gputui.trials.sweep import with_and_without
from support.recordings import both, recording, replacing, rewriting


def found(name="qwen-smoke", edit=None):
    return {finding.kind: finding for finding in judge(Run(recording(name, edit))).findings}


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


def test_in_an_older_run_a_loaded_models_weights_are_in_its_dtype():
    finding = found("qwen-smoke", replacing("facts", weights_changed_pct=1))["vanishing_updates"]
    assert finding.remedy == {"dtype": "fp32"}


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
    (rewriting("loss", lambda step, v: v + 5 if step > 5 and step % 400 < 5 else v), None, ""),
    (filling("peak_mem_gb", 0.8), None, ""),
    (both(replacing("facts", dtype="fp32"), replacing("gpusample", tensor_pct=0)), "fp32_matmul", "are idle"),
    (replacing("facts", dtype="fp32"), None, ""),
    (replacing("facts", weights_changed_pct=1, weights_dtype="bf16"), "vanishing_updates", "only 1.0%"),
    (replacing("facts", weights_changed_pct=1, weights_dtype="fp32"), None, ""),
    (replacing("facts", weights_changed_pct=1), None, ""),
]


@pytest.mark.parametrize(("edit", "kind", "words"), CARD_FAULTS)
def test_a_scripted_card(edit, kind, words):
    findings = found("tiny-gpt", edit)
    assert list(findings) == ([kind] if kind else [])
    assert all(words in finding.what for finding in findings.values())


def test_the_remedy_is_tried_against_the_settings_that_ran_without_the_profiler():
    run = Run(recording("profiled"))
    before, after = with_and_without(run.meta, run.config, judge(run).findings[0].remedy)
    assert (before.label, after.label) == ("engine=eager", "engine=graph")
    assert after.config.params == run.config.params | {"engine": "graph"}
    assert (before.config.profile.kind, before.config.steps) == (None, 500)
