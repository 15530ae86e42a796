"""The `inference` workload: a language model's prefill latency, and its decoding speed with a KV cache."""

import time
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gputui.capture.graphs import GraphPool
from gputui.config.schema import InferenceParams
from gputui.probe.core.steps.clock import StepClock
from gputui.probe.transport.sender import StepValues
from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic
from gputui.protocol.series import StepSeries
from gputui.protocol.stages import StageName
from gputui.workloads import causal_lm
from gputui.workloads.base import CannotRun, Context, engine_of, source_bytes, why_not_captured
from gputui.workloads.decoding import CannotCapture, CapturedDecoder, EagerDecoder, check_against_eager

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


_WARMUP_STEPS = 3
_GENERATIONS = 10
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
        self._engine = engine_of(context.config)
        self._decoder: EagerDecoder | None = None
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
        decoder = self._decoder = self._decoder or self._choose_the_decoder()
        self._synchronize()
        started = time.perf_counter()
        decoder.prefill(self._ids)
        self._synchronize()
        first_at = time.perf_counter()
        for _ in range(self._new_tokens - 1):
            decoder.decode()
        self._synchronize()
        values: StepValues = {StepSeries.TTFT_MS: 1000 * (first_at - started)}
        if decoded := len(self._ids) * (self._new_tokens - 1):
            values[StepSeries.DECODE_TOKENS_PER_S] = decoded / (time.perf_counter() - first_at)
        return values

    def _choose_the_decoder(self) -> EagerDecoder:
        if self._new_tokens == 1:
            return EagerDecoder(self._model)
        self._sender.facts(Facts(engine="eager", decode_bytes_per_token=self._bytes_per_token()))
        if self._engine == "eager" or self._ids.device.type != GraphPool.device_type:
            return EagerDecoder(self._model)
        self._sender.stage(StageName.CAPTURING, "a decode step as a CUDA graph")
        try:
            captured = CapturedDecoder(self._model, self._ids, self._new_tokens)
            check_against_eager(captured, self._ids, self._new_tokens)
        except Exception as error:  # A model that has no use for this cache may raise anything.
            why = str(error) if isinstance(error, CannotCapture) else why_not_captured(error)
        else:
            self._sender.facts(Facts(engine="graph"))
            return captured
        finally:
            self._sender.stage(StageName.WARMING_UP)
        if self._engine == "graph":
            raise CannotRun("model", f"Decoding cannot be captured: {why}. Set engine=auto.")
        self._sender.notice(Topic.ENGINE_FALLBACK, f"Decoding fell back from graph to eager: {why}.")
        return EagerDecoder(self._model)

    def _bytes_per_token(self) -> float | None:
        """Halfway through a generation. The rows of a batch share one reading of the weights."""
        decoder = EagerDecoder(self._model)
        decoder.prefill(torch.cat([self._ids, self._ids[:, :1].expand(-1, self._new_tokens // 2 - 1)], dim=1))
        read_bytes = decoder.bytes_for_a_token()
        return read_bytes and read_bytes / len(self._ids)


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
