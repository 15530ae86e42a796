"""Fine-tuning on one example with three losses: cross-entropy, self-distillation from a hint, and DPO."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gputui.config.schema import ComposedLossParams
from gputui.workloads import causal_lm, chat_example
from gputui.workloads.base import Context, Training, adamw

DPO_BETA = 0.1


def response_log_probs(model: Any, ids: Tensor, length: int) -> Tensor:
    """The log-probabilities at the last `length` tokens, in fp32: in bf16 the error would swamp the JSD."""
    output = model(ids, attention_mask=_causal_mask(model, ids), use_cache=False, logits_to_keep=length + 1)
    return F.log_softmax(output.logits[:, -length - 1 : -1].float(), dim=-1)


def _causal_mask(model: Any, ids: Tensor) -> Tensor | None:
    """An explicit causal mask.

    Without one, transformers waits for the device and changes kernels in capture.
    """
    if model.config._attn_implementation != "sdpa":
        return None
    rows, size = ids.shape
    hidden = torch.full((size, size), torch.finfo(model.dtype).min, dtype=model.dtype, device=ids.device)
    return hidden.triu(1).expand(rows, 1, size, size)


def summed(log_probs: Tensor, ids: Tensor) -> Tensor:
    """The log-probability of each row's response."""
    return log_probs.gather(-1, ids[:, -log_probs.shape[1] :, None]).sum(dim=(1, 2))


def jensen_shannon(log_p: Tensor, log_q: Tensor) -> Tensor:
    log_mean = torch.logaddexp(log_p, log_q) - math.log(2)
    both = log_p.exp() * (log_p - log_mean) + log_q.exp() * (log_q - log_mean)
    return both.sum(dim=-1).mean() / 2


def losses(
    model: Any,
    pair: Tensor,
    hinted: Tensor,
    *,
    length: int,
    weights: dict[str, float],
    reference: Tensor | None,
) -> dict[str, Tensor]:
    """The loss and its channels.

    `reference` is the initial model's `summed`, or None for that model itself.
    """
    with torch.no_grad():
        teacher = response_log_probs(model, hinted, length)[0]
    log_probs = response_log_probs(model, pair, length)
    scores = summed(log_probs, pair)
    gain = scores - (scores.detach() if reference is None else reference)
    channels = {
        "lm_ce": -scores[0] / length,
        "sdpo_jsd": jensen_shannon(log_probs[0], teacher),
        "trace_replay_dpo": -F.logsigmoid(DPO_BETA * (gain[0] - gain[1])),
    }
    total = torch.stack([weights[name] * value for name, value in channels.items()]).sum()
    return {"loss": total, **channels}


def build(params: ComposedLossParams, context: Context) -> Training:
    needs = causal_lm.Needs(context.usable_dtype(params.dtype), chat_example.MOST_TOKENS)
    loaded = causal_lm.load(params.model, params.weights, needs, context)
    model = loaded.model
    example = chat_example.encode(loaded.tokenizer, context.device)
    causal_lm.check_ids(model, example.hinted)
    length = example.response_length
    with torch.no_grad():
        reference = summed(response_log_probs(model, example.pair, length), example.pair)
    weights = {"lm_ce": 1.0, "sdpo_jsd": params.alpha_sdpo, "trace_replay_dpo": params.beta_replay}
    return Training(
        model=model,
        batch=lambda: (example.pair, example.hinted),
        loss=partial(losses, length=length, weights=weights, reference=reference),
        cpu_loss=partial(losses, length=length, weights=weights, reference=None),
        optimizer=adamw(model.parameters(), params.lr),
        channels=weights,
        items_per_step=example.pair.numel(),
        item="tokens",
    )
