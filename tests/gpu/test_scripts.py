"""Users' scripts on a real card."""

import re
import shutil
import subprocess
import sys

import pytest

from gputui.hardware.gpus import find_gpus
from gputui.protocol.series import GpuSeries
from support.commands import GPUTUI, findings_of, gputui, script, sets, verdict_of
from support.generated import assert_every_nan_is_seen, assert_healthy_loops_pass_with_their_own_losses
from support.loops import assert_bystanders_work_as_they_do_bare, assert_recorded_as_it_ran, watch_loops
from support.parallel import assert_figures_are_the_scripts_own
from support.savers import checkpoint, let_it_finish, ready

pytestmark = pytest.mark.gpu


def test_scripts_on_the_gpu_are_recorded_as_they_ran_without_a_sync(tmp_path):
    names = ["plain", "scaled", "gan", "compiled", "captured", "never_waits", "loader_and_evaluation"]
    names += ["sharded_scaler", "two_loaders", "functional", "chunked", "checkpointed", "graphed_module"]
    names += ["updating_in_backward", "logging", "compiled_up_to_the_update"]
    names += ["using_the_first_gradient", "compiled_with_its_loss", "signed", "with_saliency"]
    names += ["attacked", "sharpness_aware", "skipping_batches", "long_by_hand_beside_an_optimizer"]
    names += ["with_odd_groups", "dividing_by_what_is_left", "summing_a_short_group"]
    names += ["caching_gradients", "caching_gradients_behind_a_hook"]
    verdict, loops, extra_rows = watch_loops(tmp_path, "cuda", names)
    assert (verdict["status"], verdict["notices"], extra_rows) == ("passed", [], [])
    assert verdict["metrics"]["peak_mem_gb"] > 0
    for name in names:
        assert_recorded_as_it_ran(loops[name])


def test_generated_loops_keep_their_weights_and_their_losses():
    assert_healthy_loops_pass_with_their_own_losses("cuda", range(12))


def test_the_nan_of_every_generated_loop_is_seen():
    assert_every_nan_is_seen("cuda", range(12, 24))


def test_tracing_exporting_and_pickling_between_steps_work_as_they_do_bare():
    assert_bystanders_work_as_they_do_bare("cuda")


@pytest.mark.parametrize("way", ["tensor_sum", "loss_parallel"])
def test_a_loss_that_is_a_dtensor_is_read(way):
    assert_figures_are_the_scripts_own(1, "cuda", way)


@pytest.mark.parametrize("way", ["tensor_sum", "first_fsdp"])
def test_two_ranks_on_one_card_have_the_scripts_own_figures(way):
    assert_figures_are_the_scripts_own(2, "cuda", way)


@pytest.mark.parametrize(("style", "grace_s"), [("sigterm", 120), ("stubborn", 1)])
@pytest.mark.alone
def test_after_a_stop_the_vram_is_free(style, grace_s):
    def used_gb():
        return sum(card.sample().get(GpuSeries.USED_BYTES) for card in find_gpus().cards) / 1e9

    before_gb = used_gb()
    gputui("run", "--detach", *script("saver", style, "cuda"))
    ready()
    assert used_gb() > before_gb + 2
    let_it_finish()
    verdict = verdict_of("stop", "last", "--grace", grace_s)
    assert used_gb() == pytest.approx(before_gb, abs=0.05)
    assert (verdict["status"], "killed" in verdict["headline"]) == ("stopped", style == "stubborn")
    assert checkpoint()[1:] == ([] if style == "stubborn" else ["complete SIGTERM"])


@pytest.mark.parametrize(
    ("faults", "profile", "expected"),
    [
        ("cache", True, {}),
        ("tiny", False, {"launch_bound": "busy"}),
        ("syncs", True, {"host_sync": "200 times a step, at faults.py:"}),
        ("slow_data", False, {"input_bound": "for data"}),
        ("leak fp32", False, {"memory_growth": "VRAM grows by 4.", "fp32_matmul": "tensor cores are idle"}),
        ("nearly_full fp32", True, {"near_oom": "peaked", "fp32_matmul": "plain fp32"}),
        ("fragmented", False, {"near_oom": "fragmented"}),
    ],
)
@pytest.mark.alone
def test_a_planted_fault_is_named_and_nothing_else(faults, profile, expected):
    options = ["--profile", "torch"] if profile else []
    findings = findings_of(verdict_of("run", *options, *script("faults", "cuda", *faults.split()), code=0))
    print(findings)
    assert set(findings) == set(expected)
    assert all(words in findings[kind] for kind, words in expected.items())


@pytest.mark.alone
def test_another_process_on_the_card_is_named():
    code = "import torch; torch.ones(1, device='cuda'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        findings = findings_of(verdict_of("run", *script("faults", "cuda"), code=0))
        other.communicate(b"\n")
    assert "1 other process" in findings["shared_gpu"]


@pytest.mark.alone
def test_a_matmul_loop_on_the_gpu_is_nearly_all_computation():
    verdict = verdict_of("run", "--profile", "torch", *script("matmul", "cuda", 14), code=0)
    assert 90 < verdict["metrics"]["computation_pct"] <= 100


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
@pytest.mark.parametrize(
    ("arguments", "per_operator"),
    [
        (["--preset=ddp-mlp", "--profile=nvtx", *sets(steps=2, nproc="off", profile__operators="yes")], True),
        (["run", "--profile=nvtx", *script("matmul", "cuda", 2, "adam")], False),
    ],
    ids=["preset", "script"],
)
@pytest.mark.alone
def test_nsight_sees_kernels_inside_the_nested_ranges(arguments, per_operator):
    ncu = [
        "ncu",
        "--clock-control=none",
        "--metrics=gpu__time_duration.sum",
        "--nvtx",
        "--nvtx-include=step 2/",
    ]
    printed = subprocess.run([*ncu, *GPUTUI, *arguments], capture_output=True, text=True, check=False).stdout
    stacks = re.findall(r"(?:^ +<\d+,.*>\n)+", printed, re.MULTILINE)
    nested = {tuple(re.findall(r"<\d+,(.*)>", stack)) for stack in stacks}
    print(sorted(nested), printed[-1500:])
    assert {("loop", "step 2", "forward"), ("loop", "step 2", "optimizer")} <= {names[:3] for names in nested}
    assert any(name.startswith("aten::") for names in nested for name in names) == per_operator
