"""The three losses, against a float64 calculation that shares no code with them."""

import math

import numpy as np
import pytest
import torch
import transformers

from gputui.analysis.checks.presets import CPU_TOLERANCES
from gputui.workloads import composed_loss
from gputui.workloads.architectures import ARCHITECTURES
from support.commands import series_of, sets, statuses, verdict_of

pytestmark = [pytest.mark.hub, pytest.mark.forks("gputui")]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = {"lm_ce": 1.0, "sdpo_jsd": 0.1, "trace_replay_dpo": 0.05}


def load(dtype, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype, **options).eval()


@pytest.fixture(scope="module")
def example():
    return composed_loss.encode_example(
        transformers.AutoTokenizer.from_pretrained(SMOLLM), torch.device("cpu")
    )


def distributions(model, ids, length):
    """For each response token, the probabilities that the position before it gives."""
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0].double().numpy()
    rows = [np.exp(logits[at - 1] - logits[at - 1].max()) for at in range(len(ids) - length, len(ids))]
    return [row / row.sum() for row in rows]


def log_probability(model, ids, length):
    return sum(
        math.log(p[token]) for p, token in zip(distributions(model, ids, length), ids[-length:], strict=True)
    )


def expected_losses(model, initial, example):
    (chosen, rejected), hinted, n = example.pair.tolist(), example.hinted[0].tolist(), example.response_length
    jsd = 0.0
    for p, q in zip(distributions(model, chosen, n), distributions(model, hinted, n), strict=True):
        mean = (p + q) / 2
        jsd += ((p * np.log(p / mean)).sum() + (q * np.log(q / mean)).sum()) / 2 / n
    now, then = ([log_probability(m, ids, n) for ids in (chosen, rejected)] for m in (model, initial))
    dpo = math.log1p(math.exp(-0.1 * ((now[0] - then[0]) - (now[1] - then[1]))))
    lm_ce = -now[0] / n
    return {"lm_ce": lm_ce, "sdpo_jsd": jsd, "trace_replay_dpo": dpo, "loss": lm_ce + 0.1 * jsd + 0.05 * dpo}


@pytest.fixture(scope="module")
def at_step_1(example):
    model = load(torch.float64)
    return expected_losses(model, model, example)


def losses(model, example, reference=None):
    length = example.response_length
    return composed_loss.losses(
        model, example.pair, example.hinted, length=length, weights=WEIGHTS, reference=reference
    )


def test_the_example_has_the_intended_lengths(example):
    assert example.response_length == 16
    assert example.pair.shape[1] == pytest.approx(64, abs=4)
    assert example.hinted.shape[1] == pytest.approx(96, abs=6)
    assert (
        example.pair[0, -16:].tolist() == example.hinted[0, -16:].tolist() != example.pair[1, -16:].tolist()
    )


def test_the_losses_are_right_after_the_model_has_moved(example):
    model = load(torch.float32, num_hidden_layers=3)
    with torch.no_grad():
        reference = composed_loss.sequence_log_probs(
            composed_loss.response_log_probs(model, example.pair, 16), example.pair
        )
    losses(model, example, reference)["loss"].backward()
    torch.optim.SGD(model.parameters(), lr=2e-3).step()
    got = {name: value.item() for name, value in losses(model, example, reference).items()}
    assert got["trace_replay_dpo"] < 0.6
    assert got == pytest.approx(
        expected_losses(model.double(), load(torch.float64, num_hidden_layers=3), example), rel=1e-3
    )


def test_the_bf16_tolerance_leaves_room_for_pretrained_weights(example, at_step_1):
    rtol, atol = CPU_TOLERANCES["bf16"]
    with torch.no_grad():
        got = losses(load(torch.bfloat16), example)
    for name, expected in at_step_1.items():
        assert abs(float(got[name]) - expected) < (atol + rtol * expected) / 2


def test_smollm_smoke_loads_by_name_passes_and_starts_from_the_untouched_model(at_step_1):
    verdict = verdict_of(
        "--preset", "smollm-smoke", "--device", "cpu", *sets(weights="pretrained", steps=5), code=0
    )
    assert statuses(verdict)["weights"] == statuses(verdict)["channels"] == "pass"
    assert verdict["metrics"]["parameters"] == 134_515_008
    first = {name: column[0] for name, column in series_of(verdict).items() if name in at_step_1}
    assert first == pytest.approx(at_step_1, rel=1e-3)
    assert first["trace_replay_dpo"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Qwen/Qwen2.5-0.5B-Instruct", 494_032_768),
        (SMOLLM, 134_515_008),
        ("microsoft/phi-2", 2_779_683_840),
        ("openai-community/gpt2", 124_439_808),
    ],
)
def test_a_random_architecture_has_the_real_models_size(name, parameters):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**ARCHITECTURES[name])
        )
    assert sum(weight.numel() for weight in model.parameters()) == parameters


def test_smollm_with_random_weights_has_the_real_models_positions():
    assert transformers.AutoConfig.for_model(**ARCHITECTURES[SMOLLM]).max_position_embeddings == 8_192
