"""The `learning` check, spikes, and the advice for a full card, on runs that are written record by record."""

import math
from pathlib import Path

import numpy as np
import pytest

from gputui.analysis.judge import judge
from gputui.analysis.metrics.memory import PARTS
from gputui.analysis.profiling import explaining_profile
from gputui.config.resolve import for_file
from gputui.runs.run import Run
from support.recordings import check_statuses, command, recording, steps, written

FALLING = list(np.linspace(3, 1, 30))
NOISE = np.random.default_rng(0).normal(size=200)


def logged(changes=None, **series):
    series = {name: ["nan" if math.isnan(one) else float(one) for one in series[name]] for name in series}
    return judge(written(for_file(Path("x.log"), None, changes or {}), steps(from_log=True, **series)))


@pytest.mark.parametrize(
    ("series", "words"),
    [
        ({"loss": [0] * 30, "grad_norm": [0] * 30}, "the loss and the gradients stay exactly 0"),
        ({"loss": 2 + NOISE[:30] / 10, "lr": [0] * 30}, "the learning rate stays 0"),
        ({"loss": [2] * 30, "grad_norm": [0] * 30}, "the gradient norm stays exactly 0"),
    ],
)
def test_a_log_that_cannot_have_trained_fails_unless_the_check_is_off(series, words):
    verdict = logged(**series)
    assert (verdict.status, words in verdict.headline) == ("failed", True)
    assert logged({"checks.learning": "off"}, **series).status == "passed"


@pytest.mark.parametrize(
    "series",
    [
        {"loss": 2 + NOISE[:30], "grad_norm": [1] * 30},
        {"loss": FALLING[::-1]},
        {"loss": FALLING, "lr": [0] * 25 + [1e-3] * 5},
        {"loss": FALLING, "grad_norm": [0] * 30},
        {"loss": FALLING, "grad_norm": [math.nan] * 4 + [1] * 25 + [math.nan]},
        {"loss": [0] * 30, "grad_norm": [1] * 30},
    ],
    ids=["flat", "rising", "warm-up", "norm not filled in", "overflows", "a policy's loss of 0"],
)
def test_a_log_that_may_have_trained_passes(series):
    assert check_statuses(logged(**series)) == {"finite": "pass", "learning": "pass"}


def test_zeros_with_nothing_else_are_no_evidence():
    assert logged(loss=[0] * 30).status == "unchecked"


def test_a_gradient_norm_that_stays_nan_is_a_nan():
    verdict = logged(loss=[2, 1.5, 0, 0], grad_norm=[1, 1, math.nan, math.nan])
    assert (verdict.status, verdict.cause.kind, verdict.cause.step) == ("failed", "nan", 3)


@pytest.mark.parametrize(
    ("losses", "is_a_spike"),
    [
        ([9, 7, 5.5, 4.9, 4.6, 4.5, 4.5, 4.4, 24.8, 9, 4.5, 4.4, 4.3], True),
        ([*(4.5 + NOISE[:100] / 10), 24.8, *(4.5 + NOISE[100:] / 10)], True),
        (np.linspace(0.3, 28, 30), False),
        (np.exp(NOISE), False),
    ],
    ids=["early", "one step", "a steady rise", "heavy noise"],
)
def test_a_spike_is_a_sudden_jump_out_of_a_steady_loss(losses, is_a_spike):
    found = [finding.what for finding in logged(loss=losses).findings if finding.kind == "loss_spike"]
    assert ["to 24.8" in what for what in found] == [True] * is_a_spike


@pytest.mark.parametrize(
    ("rates", "is_a_spike"),
    [
        ([*np.geomspace(1e-8, 1, 105), *[1e-3] * 95], False),
        ([*np.linspace(1e-8, 1, 105), *[1.0] * 95], True),
    ],
    ids=["a range test", "a warm-up"],
)
def test_the_blow_up_that_a_range_test_looks_for_is_no_spike(rates, is_a_spike):
    losses = [*(4.5 + NOISE[:100] / 10), 9, 24.8, 50, 90, 200, *(4.5 + NOISE[105:] / 10)]
    assert ("loss_spike" in [one.kind for one in logged(loss=losses, lr=rates).findings]) == is_a_spike


def ran_out(largest, asked_gb=0.1):
    split = dict.fromkeys(PARTS, 1.0) | {largest: 9.0}
    failure = {"type": "failure", "kind": "oom", "message": "it asked", "death": "card_memory"}
    run = written(command(), {"type": "shortage", "split_gb": split, "asked_gb": asked_gb}, failure)
    run.exit.code = 1
    return run, split


@pytest.mark.parametrize(
    ("largest", "words"),
    [
        ("weights", "quantized"),
        ("gradients", "LoRA"),
        ("optimizer", "8-bit Adam"),
        ("activations", "checkpointing"),
        ("cached", "expandable_segments"),
    ],
)
def test_the_advice_for_a_full_card_fits_its_largest_part(largest, words):
    run, split = ran_out(largest)
    verdict = judge(run)
    assert (verdict.metrics.memory_gb, explaining_profile(run, verdict)) == (split, "memory")
    assert words in verdict.cause.advice
    assert verdict.metrics.peak_mem_gb == sum(split.values()) - split["cached"]


def test_a_request_larger_than_all_that_is_held_is_blamed_itself():
    assert judge(ran_out("weights", asked_gb=400)[0]).cause.advice.startswith("One tensor of 400 GB")


def test_a_real_full_card_is_split_as_torch_says_that_it_holds_it():
    verdict = judge(Run(recording("script-oom")))
    split = verdict.metrics.memory_gb
    assert "4.19 GiB is allocated by PyTorch" in verdict.cause.stack
    assert sum(split.values()) - split["cached"] == pytest.approx(4.19 * 2**30 / 1e9, rel=0.02)
    assert split["weights"] == pytest.approx(4 * verdict.metrics.parameters / 1e9, rel=0.02)


def test_a_stored_nan_keeps_its_origin():
    origin = judge(Run(recording("script-nans"))).cause.origin
    assert (origin.where, origin.module, origin.line) == ("input", None, "nans.py:71")
