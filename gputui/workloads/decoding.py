"""Greedy decoding with a cache of keys and values: as transformers runs it, and as one CUDA graph a token.

Both ignore end tokens, so every run does the same work.
"""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from gputui.capture.graphs import GraphPool
from gputui.speedups.replay.lean_layers import LeanLayers
from gputui.workloads.side_by_side import SideBySide

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_OTHER_CACHE_NAMES = ("cache", "cache_params")
_ATTENTION = "gputui_static_cache"
_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Of those that take a mask, only cuDNN's spreads one query's keys over the whole card."""
_LENGTH_MULTIPLE = 64
_CHECKED_TOKENS = 32
_ROUNDINGS = 4
"""The captured logits may be so many times as far from eager's as two eager ways are from each other."""


class CannotCapture(Exception):
    """The message says why."""


class EagerDecoder:
    def __init__(self, model: "PreTrainedModel") -> None:
        self.model = model
        self.logits = torch.empty(0)
        """Those that the latest token was chosen by, a row for each sequence."""
        self.token = torch.empty(0)
        # It differs between families of models, and between versions of transformers.
        arguments = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _OTHER_CACHE_NAMES if name in arguments), "past_key_values")
        self._cache: Any = None

    def prefill(self, prompt: Tensor) -> None:
        self._cache = None
        self._advance(prompt)

    def decode(self) -> None:
        self._advance(self.token)

    def bytes_for_a_token(self) -> int | None:
        """Decodes one, and gives the bytes that this must read: the weights that it uses, and the cache.

        None for a mixture of experts, which reads only some of its weights, and for a cache of another kind.
        """
        used: dict[int, int] = {}

        def note(module: nn.Module, inputs: object) -> None:
            if not isinstance(module, nn.Embedding):
                used.update({id(weight): weight.nbytes for weight in module.parameters(recurse=False)})

        with nn.modules.module.register_module_forward_pre_hook(note):
            self.decode()
        layers = getattr(self._cache, "layers", [None])
        cached = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        has_experts = any("expert" in name for name, _ in self.model.named_parameters())
        if has_experts or not all(isinstance(part, Tensor) for part in cached):
            return None
        return sum(used.values()) + sum(part.nbytes for part in cached if part is not None)

    def _advance(self, ids: Tensor, **more: Tensor) -> None:
        output = self.model(ids, use_cache=True, logits_to_keep=1, **{self._cache_name: self._cache}, **more)
        self.logits, self._cache = output.logits[:, -1], output[self._cache_name]
        self.token = self.logits.argmax(-1, keepdim=True)


class _StaticCache(transformers.DynamicCache):  # type: ignore[misc]
    """Keys and values at fixed addresses. The position lies on the device, and is one for all layers."""

    def __init__(self, length: int, device: torch.device) -> None:
        super().__init__()
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        self.is_decoding = False
        self._places = torch.arange(_LENGTH_MULTIPLE * math.ceil(length / _LENGTH_MULTIPLE), device=device)
        self._buffers: dict[int, list[Tensor]] = {}
        self._masks: dict[int | None, Tensor] = {}

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: object, **__: object) -> list[Tensor]:
        if layer_idx not in self._buffers:
            self._buffers[layer_idx] = [
                part.new_zeros(*part.shape[:2], len(self._places), part.shape[3]) for part in (keys, values)
            ]
        for buffer, part in zip(self._buffers[layer_idx], (keys, values), strict=True):
            if self.is_decoding:
                buffer.index_copy_(2, self.position, part)
            else:
                buffer[:, :, : part.shape[2]] = part
        return self._buffers[layer_idx] if self.is_decoding else [keys, values]

    @contextmanager
    def decoding(self, model: "PreTrainedModel") -> Iterator[None]:
        """For one call of the model on one token."""
        transformers.AttentionInterface.register(_ATTENTION, self._attend)
        usual, self.is_decoding = model.config._attn_implementation, True
        model.config._attn_implementation = _ATTENTION
        try:
            yield
        finally:
            model.config._attn_implementation, self.is_decoding = usual, False
            self._masks.clear()

    def _attend(
        self, module: object, query: Tensor, keys: Tensor, values: Tensor, mask: object, **options: Any
    ) -> tuple[Tensor, None]:
        """The heads that share their keys stand in for the positions of a query, so no key is copied."""
        if unknown := [name for name in ("softcap", "s_aux", "head_mask") if options.get(name) is not None]:
            raise CannotCapture(f"its attention takes {unknown[0]}")
        rows, heads, _, width = query.shape
        grouped = query.reshape(rows, keys.shape[1], -1, width)
        mask = self._mask(options.get("sliding_window"), query.dtype)
        with sdpa_kernel(_KERNELS, set_priority=True):
            output = scaled_dot_product_attention(grouped, keys, values, mask, scale=options.get("scaling"))
        return output.reshape(rows, 1, heads, -1), None

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            age = self.position - self._places
            is_seen = (age >= 0) & (age < (window or len(self._places)))
            self._masks[window] = torch.where(is_seen, 0, -math.inf).to(dtype).view(1, 1, 1, -1)
        return self._masks[window]


class CapturedDecoder(EagerDecoder):
    """The graph takes its token from its own last output, so the host only launches it."""

    def __init__(self, model: "PreTrainedModel", prompt: Tensor, new_tokens: int) -> None:
        """Raises whatever the model does if it cannot work with this cache, or cannot be captured."""
        super().__init__(model)
        self._cache = self._static = _StaticCache(prompt.shape[1] + new_tokens, prompt.device)
        self._lean = LeanLayers(list(model.modules()))
        self._side_by_side = SideBySide(model)
        self._next = torch.zeros_like(prompt[:, :1])
        self.prefill(prompt)
        for _ in range(2):  # Libraries set up for each shape and stream at its first use, outside a graph.
            self._static.position.fill_(prompt.shape[1])
            self._step()
        self._pool = GraphPool(prompt.device)
        self._graph, self._captured_logits = self._pool.capture(self._step)

    def prefill(self, prompt: Tensor) -> None:
        self._advance(prompt)
        self.token = self._next.copy_(self.token)
        self._static.position.fill_(prompt.shape[1])

    def decode(self) -> None:
        self._graph.replay()
        self.logits = self._captured_logits

    def _step(self) -> Tensor:
        position = self._static.position
        with self._static.decoding(self.model), self._lean.applied(), self._side_by_side.applied():
            self._advance(self._next, position_ids=position.expand(len(self._next), 1))
        self.token = self._next.copy_(self.token)
        position += 1
        return self.logits


def check_against_eager(captured: CapturedDecoder, prompt: Tensor, new_tokens: int) -> None:
    """Raises CannotCapture unless eager decoding chooses the same tokens by the same logits.

    Where two tokens tie to within rounding, either is right. So eager goes on from the captured one's.
    """
    eager, count = EagerDecoder(captured.model), min(new_tokens, _CHECKED_TOKENS)
    captured.prefill(prompt)
    eager.prefill(prompt)
    tokens, ours, theirs = [captured.token.clone()], [], []
    for _ in range(count - 1):
        eager.token = tokens[-1]
        eager.decode()
        captured.decode()
        tokens.append(captured.token.clone())
        ours.append(captured.logits.float().clone())
        theirs.append(eager.logits.float())
    expected = torch.stack(theirs, dim=1)
    if not expected.isfinite().all():  # That is the model's fault, and the check of the logits will say so.
        return
    whole = captured.model(torch.cat([prompt, *tokens[:-1]], 1), use_cache=False, logits_to_keep=count - 1)
    last_digit = torch.finfo(whole.logits.dtype).eps * expected.abs().max()
    allowed = _ROUNDINGS * ((whole.logits[:, 1 - count :] - expected).abs().max() + last_digit)
    gaps = (torch.stack(ours, dim=1) - expected).abs().amax(-1)
    shortfalls = expected.amax(-1) - expected.gather(-1, torch.stack(tokens[1:], dim=1)).squeeze(-1)
    is_right = ((gaps <= allowed) & (shortfalls <= 2 * allowed)).all(0)
    if not is_right.all():
        wrong = int(is_right.int().argmin())
        raise CannotCapture(
            f"token {wrong + 2} is not eager's: its logits differ by {float(gaps[:, wrong].max()):.2g}"
        )
