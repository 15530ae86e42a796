"""Decoding with a static cache, on real models of transformers. Host graphs stand in for CUDA's."""

import pytest
import torch
import transformers

from gputui.speedups.replay.lean_layers import LeanLayers
from gputui.workloads import decoding
from gputui.workloads.decoding import CannotCapture, CapturedDecoder, EagerDecoder, check_against_eager
from support.host_graphs import use_host_graphs

SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
GROUPED = {"num_key_value_heads": 2}
FAMILIES = {
    "phi": {},
    "gpt2": {},
    "qwen2": GROUPED,
    "cohere": GROUPED,
    "mistral": GROUPED | {"sliding_window": 8},
    "opt": {},
}


def model_of(family, **settings):
    torch.manual_seed(0)
    settings = SIZES | FAMILIES.get(family, {}) | {"num_attention_heads": 4, "pad_token_id": 0} | settings
    config = transformers.AutoConfig.for_model(family, **settings, initializer_range=0.2)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def generated(decoder, prompt, count):
    decoder.prefill(prompt)
    tokens = [decoder.token.clone()]
    for _ in range(count - 1):
        decoder.decode()
        tokens.append(decoder.token.clone())
    return torch.cat(tokens, dim=1).tolist()


@pytest.fixture
def prompt(monkeypatch):
    use_host_graphs(monkeypatch.setattr)
    return torch.randint(1, 255, (2, 20), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_captured_decoder_gives_eagers_tokens_every_time(family, prompt):
    model = model_of(family)
    expected = generated(EagerDecoder(model), prompt, 12)
    captured = CapturedDecoder(model, prompt, 12)
    check_against_eager(captured, prompt, 12)
    assert generated(captured, prompt, 12) == generated(captured, prompt, 12) == expected
    assert generated(EagerDecoder(model), prompt, 12) == expected


@torch.no_grad()
def test_one_that_sees_the_wrong_keys_is_refused(prompt, monkeypatch):
    mask = decoding._StaticCache._mask
    monkeypatch.setattr(decoding._StaticCache, "_mask", lambda cache, _, dtype: mask(cache, 16, dtype))
    with pytest.raises(CannotCapture, match="token 2 is not eager's"):
        check_against_eager(CapturedDecoder(model_of("qwen2"), prompt, 12), prompt, 12)


@pytest.mark.parametrize("is_tied", [True, False])
@torch.no_grad()
def test_a_token_reads_the_cache_and_all_weights_but_a_table_that_is_only_looked_up(is_tied, prompt):
    model = model_of("qwen2", tie_word_embeddings=is_tied)
    decoder = EagerDecoder(model)
    decoder.prefill(prompt)
    weights = model.num_parameters() - (0 if is_tied else 300 * 64)
    layers, rows, positions, heads, width = 2, 2, 21, 2, 16
    assert decoder.bytes_for_a_token() == 4 * (weights + 2 * layers * rows * positions * heads * width)


@pytest.mark.parametrize(("family", "settings"), [("mixtral", GROUPED), ("mamba", {})])
@torch.no_grad()
def test_no_bytes_are_guessed_for_experts_or_another_cache(family, settings, prompt):
    decoder = EagerDecoder(model_of(family, **settings))
    decoder.prefill(prompt)
    assert decoder.bytes_for_a_token() is None


@pytest.mark.parametrize("family", ["phi", "gpt2", "qwen2", "cohere"])
def test_lean_layers_give_the_same_loss_and_gradients(family, prompt):
    model = model_of(family)
    lean = LeanLayers(list(model.modules()))
    plain_loss = model(prompt, labels=prompt).loss
    with lean.applied():
        lean_loss = model(prompt, labels=prompt).loss
    assert bool(lean) == (family != "cohere")  # Its norm and its rotation only look like Llama's.
    plain, ours = (torch.autograd.grad(loss, list(model.parameters())) for loss in (plain_loss, lean_loss))
    torch.testing.assert_close((lean_loss, ours), (plain_loss, plain), atol=1e-5, rtol=1e-4)
