"""HRM, inference and the card check, on the CPU."""

import pytest
import torch
import transformers

from gputui.config.schema import HrmParams
from gputui.workloads import hrm
from gputui.workloads.tiers import Tiers
from support.commands import gputui, series_of, sets, statuses, verdict_of

pytestmark = pytest.mark.forks("gputui", "torch")

CARD = ["--preset", "gpu-check", "--device", "cpu", *sets(steps=4, size=128, copy_mb=1, round_s=0.01)]
INFERENCE = ["--preset", "gpt2-inference", "--device", "cpu"]


@pytest.mark.parametrize(("width", "parameters"), [(1024, 102_828_034), (512, 27_296_770), (128, 2_105_602)])
def test_hrm_has_the_exact_parameter_count(width, parameters):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in hrm.Hrm(HrmParams(width=width)).parameters()) == parameters


def test_hrm_runs_l_l_h_l_without_gradient_and_then_l_h_with():
    model, calls = hrm.Hrm(HrmParams(width=32, layers=1, seq_len=4)), []

    def spy(h, weights, *rope):
        level = "L" if weights[0] is model.low[0][0] else "H"
        calls.append(level if torch.is_grad_enabled() else level.lower())
        return hrm.block(h, weights, *rope)

    model.block = spy
    model(torch.zeros(1, 4, dtype=torch.long), torch.float32, None)
    assert "".join(calls) == "llhlLH"


def test_tiering_gives_the_same_gradients_bit_for_bit():
    model, (ids, labels) = hrm.Hrm(HrmParams(width=32, seq_len=8)), torch.randint(32, (2, 2, 8))
    grads, tiers = [], Tiers(torch.device("cpu"), blocks=8)
    for used in (None, tiers, tiers):
        model.zero_grad()
        hrm.loss(model, ids, labels, dtype=torch.float32, tiers=used).backward()
        grads.append(torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None]))
    assert torch.equal(grads[0], grads[1])
    assert torch.equal(grads[0], grads[2])
    readings = tiers.readings()
    assert readings["host_tier_gb"] == pytest.approx(3 * readings["device_tier_gb"])
    assert readings["host_tier_gb"] > 0


def test_hrm_tiered_passes_although_its_halting_head_gets_no_gradient():
    verdict = verdict_of("--preset", "hrm-tiered", "--device", "cpu", code=0)
    assert verdict["metrics"]["all_grads_finite"] is True
    assert verdict["metrics"]["moved_gb"] == 2 * verdict["metrics"]["host_tier_gb"] > 0


@pytest.mark.hub
def test_pretrained_gpt2_reports_latency_throughput_and_generation():
    verdict = verdict_of(*INFERENCE, *sets(weights="pretrained", seq_len=16, batch_size=2, steps=6), code=0)
    metrics, timed_ms = verdict["metrics"], series_of(verdict)["step_ms"][3:]
    assert (verdict["status"], statuses(verdict)["weights"], metrics["parameters"]) == (
        "passed",
        "pass",
        124_439_808,
    )
    assert (
        metrics["throughput"] == pytest.approx(32 * 3000 / sum(timed_ms)) == 16 * metrics["inferences_per_s"]
    )
    assert min(metrics["ttft_ms"], metrics["decode_tokens_per_s"]) > 0
    assert "Throughput" in gputui("show").stdout


@pytest.mark.parametrize(
    ("config", "kind", "words"),
    [
        ({"n_positions": 64}, "model", "has 64 positions, and this run needs 136"),
        ({"n_embd": 2**20, "n_head": 8}, "oom", "weights alone take"),
    ],
)
def test_a_model_that_cannot_do_the_run_is_refused_before_its_weights_are_read(tmp_path, config, kind, words):
    transformers.GPT2Config(**config).save_pretrained(tmp_path / "model")
    verdict = verdict_of(*INFERENCE, *sets(model="model"), code=3)
    assert (verdict["cause"]["kind"], verdict["cause"]["stack"]) == (kind, None)
    assert words in verdict["headline"]


def test_without_a_gpu_the_card_check_is_unchecked():
    verdict = verdict_of(*CARD, code=0)
    assert (verdict["status"], verdict["passed"]) == ("unchecked", False)


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        (
            "torch.mm = lambda a, b, out: (mm(a, b, out=out), next(calls) == 50 and out[5, 7].add_(1e-3))",
            "1 of ",
        ),
        (
            "torch.Tensor.__matmul__ = lambda a, b: mm(a, b) + 0.01 * (a.itemsize == 4)",
            "differs from the CPU's",
        ),
    ],
    ids=["one product", "every product"],
)
def test_a_corrupt_product_fails_the_card_check(importable, patch, words):
    lines = ["import itertools, sys", "if 'gputui.worker' in sys.orig_argv[2]:"]
    importable(
        "sitecustomize",
        "\n".join([*lines, f" import torch; mm, calls = torch.mm, itertools.count(); {patch}"]),
    )
    verdict = verdict_of(*CARD, code=1)
    assert statuses(verdict)["products"] == "fail"
    assert words in verdict["headline"]
