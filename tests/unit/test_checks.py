"""Each check passes on a real GPU run, and fails once its fault is written into that run."""

from pathlib import Path

import pytest

from gputui import events
from gputui.analysis.checks import CHECKLISTS, Checklist
from gputui.analysis.judge import judge
from gputui.config.kinds import TRAITS
from gputui.config.resolve import for_file, for_process, parse_assignments
from gputui.config.run_config import AttachedProcess
from gputui.hardware import specs
from gputui.protocol.notices import Topic
from gputui.runs.folder import RunFolder
from gputui.runs.run import Run
from support.recordings import (
    RECORDINGS,
    both,
    check_statuses,
    recording,
    replacing,
    rewriting,
    steps,
    written,
)


def judged(edit=None, config=None):
    return judge(Run(recording(edit=edit, config=config)))


def named(verdict, name):
    return next(check for check in verdict.checks if check.name == name)


def pretrained(**facts):
    return both(replacing("facts", weights="pretrained", **facts), lambda r: r.get("topic") != "weights")


def test_the_recording_passes_and_does_not_count_random_weights_as_a_pass():
    verdict = judged()
    assert (verdict.status, verdict.exit_code) == ("passed", 0)
    assert {check.name: check.status for check in verdict.checks if check.status != "pass"} == {
        "weights": "skip"
    }
    assert len(verdict.checks) == 9
    assert "random weights" in verdict.headline
    assert verdict.metrics.parameters == 494_032_768
    assert verdict.metrics.timed_steps == 45


@pytest.mark.parametrize("path", sorted(RECORDINGS.iterdir()), ids=lambda path: path.name)
def test_every_stored_run_of_format_1_opens_whole_and_is_judged_as_it_was(path):
    run = Run(RunFolder(path))
    stored, now = run.folder.stored_verdict(), judge(run)
    assert (run.meta.format, run.damaged_lines) == (1, 0)
    assert (now.status, now.metrics.steps) == (stored.status, stored.metrics.steps)
    assert now.metrics.median_step_ms == stored.metrics.median_step_ms
    assert repr(now.metrics.final_loss) == repr(stored.metrics.final_loss)  # It may be NaN.


FAULTS = [
    ("weights", pretrained(missing_weights=["lm_head.weight"]), "lacks 1 tensor: lm_head.weight"),
    ("weights", both(pretrained(), replacing("facts", weights_device="cpu")), "on cpu, not in bf16 on cuda"),
    ("weights", both(pretrained(), replacing("facts", dtype="fp16")), "in fp16 on cuda, not in bf16"),
    ("completed", lambda record: 20 not in record.get("step", []), "steps were recorded"),
    ("completed", lambda record: 50 not in record.get("step", []), "of 50 steps ran"),
    ("completed", replacing("hostsample", t="never"), "cannot be read"),
    ("finite", rewriting("loss", lambda step, v: "nan" if step == 7 else v), "loss became NaN at step 7"),
    ("finite", rewriting("grad_norm", lambda step, v: "inf" if step > 8 else v), "norm became inf at step 9"),
    ("finite", rewriting("sdpo_jsd", lambda step, v: "-inf" if step == 2 else v), "sdpo_jsd became -inf"),
    ("channels", rewriting("sdpo_jsd", lambda step, v: 0), "sdpo_jsd 0 at step 1"),
    ("loss", rewriting("loss", lambda step, v: max(v, 7)), "of the weights: try lr=1e-4"),
    ("memory", rewriting("peak_mem_gb", lambda step, v: 8 if step == 30 else v), "peaked at 8.00 GB"),
    ("stable", rewriting("step_ms", lambda step, v: v * 1.3 if step > 30 else v), "a step"),
    ("stable", rewriting("step_ms", lambda step, v: v * 0.7 if step > 30 else v), "a step"),
    ("throttling", replacing("gpusample", clock_events=0x20), "thermal slowdown"),
    ("throttling", replacing("gpusample", clock_events=0x84), "power brake"),
    ("matches_cpu", rewriting("sdpo_jsd", lambda step, v: v * 1.2), "sdpo_jsd"),
]


@pytest.mark.parametrize(("name", "edit", "words"), FAULTS, ids=[f"{f[0]}-{f[2]}" for f in FAULTS])
def test_a_fault_fails_its_check_and_the_run(name, edit, words):
    verdict = judged(edit)
    assert named(verdict, name).status == "fail"
    assert words in named(verdict, name).detail
    assert (verdict.status, verdict.passed, verdict.exit_code) == ("failed", False, 1)


@pytest.mark.parametrize(
    "edit",
    [
        pretrained(),
        replacing("gpusample", clock_events=0x4 | 0x1),
        rewriting("step_ms", lambda step, v: v * 100 if step in (1, 2, 3, 4, 5, 40) else v),
    ],
    ids=["pretrained", "power cap", "slow warm-up and one spike"],
)
def test_what_is_normal_still_passes(edit):
    assert judged(edit).status == "passed"


def test_a_channel_with_no_weight_may_be_zero():
    edit = both(
        rewriting("sdpo_jsd", lambda step, v: 0), replacing("facts", channels={"lm_ce": 1, "sdpo_jsd": 0})
    )
    assert named(judged(edit), "channels").status == "pass"


def test_failing_the_memory_check_in_fp32_says_what_the_state_alone_takes():
    verdict = judged(both(replacing("facts", dtype="fp32"), rewriting("peak_mem_gb", lambda step, v: 9)))
    assert "alone take 7.9 GB" in named(verdict, "memory").detail


def test_without_nvml_the_throttling_check_is_skipped_and_gpu_figures_are_unknown():
    verdict = judged(lambda record: not record["type"].startswith("gpu"))
    assert named(verdict, "throttling").status == "skip"
    assert verdict.metrics.gpu_busy_pct is None


def test_without_its_main_check_a_run_is_unchecked():
    verdict = judged(config=lambda config: config["checks"].update(max_loss_ratio=None))
    assert (verdict.status, verdict.passed, verdict.exit_code) == ("unchecked", False, 0)


def test_an_attached_process_never_passes_however_healthy_its_log():
    verdict = judge(written(for_process(AttachedProcess(1, 0)), steps(from_log=True, loss=[2, 1])))
    assert (verdict.status, check_statuses(verdict)["finite"]) == ("unchecked", "pass")


@pytest.mark.parametrize("kind", [kind for kind, traits in TRAITS.items() if not traits.is_attached])
def test_a_run_whose_main_check_is_absent_does_not_pass(kind, monkeypatch):
    def healthy():
        if kind == "log":
            return written(for_file(Path("x.log"), None, {}), steps(from_log=True, loss=[2, 1]))
        names = {"training": "tiny-gpt", "inference": "phi2-inference", "card": "gpu-check"}
        return Run(recording(names.get(kind, "script-healthy")))

    assert judge(healthy()).status == "passed"
    required, shown = CHECKLISTS[kind]
    monkeypatch.setitem(
        CHECKLISTS, kind, Checklist(required, [one for one in shown if one is not required[0]])
    )
    assert judge(healthy()).status == "unchecked"


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ("max_peak_mem_gb=1", {"memory": "skip"}),
        ("max_step_drift_pct=5", {"stable": "skip", "throttling": "skip"}),
        ("max_loss_ratio=0.1", {"loss": "fail"}),
        ("max_final_loss=5", {"loss": "pass"}),
    ],
)
def test_every_limit_that_is_set_on_a_log_gets_its_check(limit, expected):
    config = for_file(Path("x.log"), None, parse_assignments([f"checks.{limit}"]))
    verdict = judge(written(config, steps(from_log=True, loss=[2, 1])))
    assert check_statuses(verdict) == {"finite": "pass", "learning": "pass"} | expected


@pytest.mark.parametrize("name", ["tiny-gpt", "phi2-inference", "gpu-check", "script-healthy"])
def test_a_notices_topic_decides_whether_any_kind_of_run_can_pass(name):
    run, barring = Run(recording(name)), set()
    for topic in [*Topic, "from a later version"]:
        run.notices = [events.Notice(t=0, topic=topic, text="Any words.")]
        if judge(run).status != "passed":
            barring.add(topic)
    known = {"probe", "dropped", "unread", "printed", "absent", "error", "short", "doubtful_loss"}
    known |= {"speedup_data", "speedup_differed"}
    assert barring == {*known, "later_log", "weights_unseen", "from a later version"}


def test_a_worker_that_dies_after_its_last_step_does_not_pass():
    verdict = judged(replacing("exit", code=-11))
    assert (verdict.status, verdict.cause.kind) == ("crashed", "signal")


def test_a_run_with_no_end_and_no_recorder_is_interrupted():
    verdict = judged(lambda record: record["type"] != "exit")
    assert (verdict.status, verdict.passed) == ("interrupted", False)


def test_a_forward_pass_that_gives_only_zeros_does_not_match_the_cpu():
    edit = rewriting("loss", lambda step, value: 5.545 if step == 1 else value)
    assert named(judge(Run(recording("tiny-gpt", edit))), "matches_cpu").status == "fail"


CARD_FAULTS = [
    ("burst", replacing("facts", burst_tflops=400), "400 TFLOP/s of a rated 989"),
    ("sustained", rewriting("tflops", lambda step, v: v / 2 if step > 40 else v), "of a rated 989"),
    ("bandwidth", replacing("facts", memory_gb_per_s=2000), "of a rated 3,350"),
    ("throttling", replacing("gpusample", clock_events=0x40), "hardware thermal slowdown"),
    ("pcie", replacing("gpusample", pcie_width=4), "4 of 16 lanes"),
    ("ecc", replacing("gpusample", ecc_errors=2), "2 uncorrected errors"),
    ("rows", replacing("gpusample", remap_unfinished=True), "waits for a reset"),
]


@pytest.mark.parametrize(("name", "edit", "words"), CARD_FAULTS, ids=[fault[0] for fault in CARD_FAULTS])
def test_a_slow_throttled_or_damaged_card_fails(name, edit, words):
    verdict = judge(Run(recording("gpu-check", edit)))
    assert [check.name for check in verdict.checks if check.status != "pass"] == [name]
    assert (verdict.status, words in named(verdict, name).detail) == ("failed", True)


def test_a_link_with_half_its_lanes_may_be_wired_so_and_is_no_failure():
    verdict = judge(Run(recording("gpu-check", replacing("gpusample", pcie_width=8))))
    assert (verdict.status, named(verdict, "pcie").status) == ("passed", "skip")
    assert "8 of 16 lanes" in named(verdict, "pcie").detail


@pytest.mark.parametrize(("drift", "status"), [(0.001, "passed"), (0.5, "failed"), ("nan", "failed")])
def test_logits_that_do_not_repeat_fail(drift, status):
    edit = rewriting("logit_drift", lambda step, value: drift if step == 9 else value)
    verdict = judge(Run(recording("phi2-inference", edit)))
    assert (verdict.status, named(verdict, "logits").status) == (status, status[:4])


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA L4", 121),
        ("NVIDIA GeForce RTX 4090", 165.2),
        *((name, None) for name in ("NVIDIA H20", "NVIDIA L40", "NVIDIA A10G", "NVIDIA H200 NVL")),
        *(
            (name, None)
            for name in ("NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA H100 80GB HBM3 MIG 1g.10gb")
        ),
    ],
)
def test_only_the_card_itself_gets_its_rated_figure(name, tflops):
    assert getattr(specs.rating(name), "tflops", None) == tflops
