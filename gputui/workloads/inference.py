"""The `inference` workload: a language model's prefill latency, and its decoding speed with a KV cache."""

import inspect
import time
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gputui.config.schema import InferenceParams
from gputui.probe.core.steps.clock import StepClock
from gputui.probe.transport.sender import StepValues
from gputui.protocol.facts import Facts
from gputui.protocol.series import StepSeries
from gputui.protocol.stages import StageName
from gputui.workloads import causal_lm
from gputui.workloads.base import Context, source_bytes

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


_WARMUP_STEPS = 3
_GENERATIONS = 10
_OTHER_CACHE_NAMES = ("cache", "cache_params")
_MAX_BYTES_PER_TOKEN = 8


class Inference:
    """The inference test. A step is one synchronized pass over the prompt, without checks or generation."""

    def __init__(self, model: "PreTrainedModel", ids: Tensor, new_tokens: int, context: Context) -> None:
        self._model = model
        self._ids = ids
        self._new_tokens = new_tokens
        self._sender = context.sender
        self._synchronize = torch.get_device_module(context.device).synchronize
        self._generate_every = max((context.config.steps or 0) // _GENERATIONS, 2)
        # It differs between families of models, and between versions of transformers.
        arguments = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _OTHER_CACHE_NAMES if name in arguments), "past_key_values")
        self._first_fingerprint: Tensor | None = None

    def step(self, clock: StepClock) -> None:
        done = clock.steps
        if done in (0, _WARMUP_STEPS):
            self._sender.stage(StageName.RUNNING if done else StageName.WARMING_UP)
        is_warmup = done < _WARMUP_STEPS
        values: StepValues = {StepSeries.WARMUP: 1.0} if is_warmup else {}
        is_due = done == 0 if is_warmup else (done - _WARMUP_STEPS) % self._generate_every == 0
        if self._new_tokens and is_due:
            values |= self._generate()
        self._synchronize()
        clock.restart()
        logits = self._model(self._ids, use_cache=True).logits
        end = clock.now()
        # Every position's extremes, through which a NaN anywhere shows, and the whole of the last position.
        fingerprint = torch.cat([logits.amax(-1), logits.amin(-1), logits[:, -1]], dim=1).float()
        if self._first_fingerprint is None:
            self._first_fingerprint = fingerprint
        drift = (fingerprint - self._first_fingerprint).abs().max()
        clock.end_step(values, [(StepSeries.LOGIT_DRIFT, drift)], end)

    def _generate(self) -> StepValues:
        self._synchronize()
        started = time.perf_counter()
        token, cache = self._next_token(self._ids, None)
        self._synchronize()
        first_at = time.perf_counter()
        for _ in range(self._new_tokens - 1):
            token, cache = self._next_token(token, cache)
        self._synchronize()
        values: StepValues = {StepSeries.TTFT_MS: 1000 * (first_at - started)}
        if decoded := len(token) * (self._new_tokens - 1):
            values[StepSeries.DECODE_TOKENS_PER_S] = decoded / (time.perf_counter() - first_at)
        return values

    def _next_token(self, ids: Tensor, cache: object) -> tuple[Tensor, object]:
        """The next token and the cache.

        It is greedy and ignores end tokens, so every run does the same work.
        """
        output = self._model(ids, use_cache=True, logits_to_keep=1, **{self._cache_name: cache})
        return output.logits[:, -1:].argmax(-1), output[self._cache_name]


def _text_ids(tokenizer: "PreTrainedTokenizerBase | None", batch_size: int, seq_len: int) -> Tensor:
    """A batch of ids with real text in every position, so that nothing is padded."""
    count = batch_size * seq_len
    ids = source_bytes(at_least=1)[: min(count * _MAX_BYTES_PER_TOKEN, 1_000_000)].long()
    if tokenizer is not None:
        text = bytes(ids.tolist()).decode(errors="ignore")
        ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    return ids.repeat(count // len(ids) + 1)[:count].view(batch_size, seq_len)


def build(params: InferenceParams, context: Context) -> Inference:
    needs = causal_lm.Requirements(
        context.usable_dtype(params.dtype, "fp16"), params.seq_len + params.new_tokens
    )
    loaded = causal_lm.load(params.model, params.weights, needs, context)
    ids = _text_ids(loaded.tokenizer, params.batch_size, params.seq_len)
    causal_lm.check_ids(loaded.model, ids)
    parameters = sum(weight.numel() for weight in loaded.model.parameters())
    context.sender.facts(Facts(parameters=parameters, items_per_step=ids.numel(), item="tokens"))
    return Inference(loaded.model, ids.to(context.device), params.new_tokens, context)
