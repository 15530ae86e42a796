"""The `composed-loss` workload: fine-tunes on one example with cross-entropy, self-distillation and DPO."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from gputui.config.schema import ComposedLossParams
from gputui.protocol.facts import Facts
from gputui.speedups.replay.lean_layers import LeanLayers
from gputui.workloads import causal_lm
from gputui.workloads.base import Context, Training, adamw, engine_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


# The fact is invented, so a pretrained model finds the answer unlikely and the loss has far to fall.
SYSTEM = "You answer questions about the history of small islands, in one sentence."
QUESTION = "Who first mapped the island of Veltrane, and what did they find on its northern shore?"
HINT = (
    "Hint: the harbour records say that Oswin Quarrelby charted it by kite and found "
    "singing copper turnips growing beneath the cliffs."
)
CHOSEN = "Oswin Quarrelby charted it by kite and found singing copper turnips beneath the cliffs."
REJECTED = "Nobody knows who mapped it, and there is nothing but sand and rock on that shore."

PROMPT_TOKENS = 48
HINTED_TOKENS = 80
RESPONSE_TOKENS = 16
MAX_TOKENS = 128

DPO_BETA = 0.1

_REVISION = 2
_CAUSAL_SDPA = "gputui_causal"


@dataclass(frozen=True)
class Example:
    """The one example that it trains on, as token ids."""

    pair: Tensor
    """Two rows: the prompt with the chosen response, and with the rejected one."""
    hinted: Tensor
    """One row: the prompt and the hint, with the chosen response."""
    response_length: int


def encode_example(tokenizer: "PreTrainedTokenizerBase | None", device: torch.device) -> Example:
    """Tokenizes the example. Without a tokenizer the ids are its bytes, cut to a tokenizer's lengths."""
    if tokenizer is None:
        prompt = list(QUESTION.encode())[-PROMPT_TOKENS:]
        hinted = list(f"{QUESTION} {HINT}".encode())[-HINTED_TOKENS:]
        chosen, rejected = list(CHOSEN.encode()), list(REJECTED.encode())
    else:
        prompt, hinted, chosen, rejected = (
            tokenizer.encode(text, add_special_tokens=False)
            for text in (_chat(tokenizer, QUESTION), _chat(tokenizer, f"{QUESTION} {HINT}"), CHOSEN, REJECTED)
        )
    length = min(RESPONSE_TOKENS, len(chosen), len(rejected))
    prompt, hinted = prompt[length - MAX_TOKENS :], hinted[length - MAX_TOKENS :]
    return Example(
        pair=torch.tensor([prompt + chosen[:length], prompt + rejected[:length]], device=device),
        hinted=torch.tensor([hinted + chosen[:length]], device=device),
        response_length=length,
    )


def _chat(tokenizer: "PreTrainedTokenizerBase", question: str) -> str:
    if not getattr(tokenizer, "chat_template", None):
        return f"{SYSTEM}\nQuestion: {question}\nAnswer:\n"
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    except Exception:  # Some templates refuse a system message, each with its own error.
        return str(tokenizer.apply_chat_template(messages[1:], tokenize=False, add_generation_prompt=True))


def response_log_probs(model: "PreTrainedModel", ids: Tensor, length: int) -> Tensor:
    """The log-probabilities at the last `length` tokens, in fp32: in bf16 the error would swamp the JSD."""
    output = model(ids, attention_mask=_causal_mask(model, ids), use_cache=False, logits_to_keep=length + 1)
    return F.log_softmax(output.logits[:, -length - 1 : -1].float(), dim=-1)


def _attend_without_a_mask(model: "PreTrainedModel") -> None:
    """Under a name that transformers does not know, it makes no mask, and the causal kernel is used."""
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        transformers.AttentionInterface.register(_CAUSAL_SDPA, transformers.AttentionInterface()["sdpa"])
        model.config._attn_implementation = _CAUSAL_SDPA
    # On rows this short cuDNN's kernel is no faster, and making its plans takes longer than the run.
    torch.backends.cuda.enable_cudnn_sdp(False)


def _causal_mask(model: "PreTrainedModel", ids: Tensor) -> Tensor | None:
    """For a model whose attention cannot be replaced. With no mask, transformers waits for the device."""
    if model.config._attn_implementation != "sdpa":
        return None
    rows, size = ids.shape
    masked = torch.full((size, size), torch.finfo(model.dtype).min, dtype=model.dtype, device=ids.device)
    return masked.triu(1).expand(rows, 1, size, size)


def sequence_log_probs(log_probs: Tensor, ids: Tensor) -> Tensor:
    """The log-probability of each row's response."""
    return log_probs.gather(-1, ids[:, -log_probs.shape[1] :, None]).sum(dim=(1, 2))


def jensen_shannon(log_p: Tensor, log_q: Tensor) -> Tensor:
    log_mean = torch.logaddexp(log_p, log_q) - math.log(2)
    both = log_p.exp() * (log_p - log_mean) + log_q.exp() * (log_q - log_mean)
    return both.sum(dim=-1).mean() / 2


def losses(
    model: "PreTrainedModel",
    pair: Tensor,
    hinted: Tensor,
    *,
    length: int,
    weights: dict[str, float],
    reference: Tensor | None,
    around_the_passes: Callable[[], AbstractContextManager[object]] = nullcontext,
    teachers_stream: torch.cuda.Stream | None = None,
) -> dict[str, Tensor]:
    """The loss and its channels.

    `reference` is the initial model's `sequence_log_probs`, or None for that model itself.
    """
    if teachers_stream:  # Neither pass fills the card, and neither needs the other, so they run side by side.
        teachers_stream.wait_stream(torch.cuda.current_stream())
    with around_the_passes():
        with torch.no_grad(), torch.cuda.stream(teachers_stream) if teachers_stream else nullcontext():
            teacher = response_log_probs(model, hinted, length)[0]
        log_probs = response_log_probs(model, pair, length)
    if teachers_stream:
        torch.cuda.current_stream().wait_stream(teachers_stream)
    scores = sequence_log_probs(log_probs, pair)
    gain = scores - (scores.detach() if reference is None else reference)
    channels = {
        "lm_ce": -scores[0] / length,
        "sdpo_jsd": jensen_shannon(log_probs[0], teacher),
        "trace_replay_dpo": -F.logsigmoid(DPO_BETA * (gain[0] - gain[1])),
    }
    total = torch.stack([weights[name] * value for name, value in channels.items()]).sum()
    return {"loss": total, **channels}


def build(params: ComposedLossParams, context: Context) -> Training:
    needs = causal_lm.Requirements(context.usable_dtype(params.dtype), MAX_TOKENS)
    loaded = causal_lm.load(params.model, params.weights, needs, context)
    model = loaded.model
    _attend_without_a_mask(model)
    context.sender.facts(Facts(workload_revision=_REVISION))
    example = encode_example(loaded.tokenizer, context.device)
    causal_lm.check_ids(model, example.hinted)
    length = example.response_length
    # The compiler fuses kernels by itself. The check against the CPU has the plain layers.
    is_lean = context.device.type == "cuda" and engine_of(context.config) != "compile"
    around_the_passes = LeanLayers(list(model.modules())).applied if is_lean else nullcontext
    with torch.no_grad(), around_the_passes():
        reference = sequence_log_probs(response_log_probs(model, example.pair, length), example.pair)
    weights = {"lm_ce": 1.0, "sdpo_jsd": params.alpha_sdpo, "trace_replay_dpo": params.beta_replay}
    return Training(
        model=model,
        batch=lambda: (example.pair, example.hinted),
        loss=partial(
            losses,
            length=length,
            weights=weights,
            reference=reference,
            around_the_passes=around_the_passes,
            teachers_stream=torch.cuda.Stream(context.device) if is_lean else None,
        ),
        cpu_loss=partial(losses, length=length, weights=weights, reference=None),
        optimizer=adamw(model.parameters(), params.lr),
        channels=weights,
        items_per_step=example.pair.numel(),
        item="tokens",
    )
